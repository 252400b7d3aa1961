//! oslo.messaging's envelopes, and the notifications, objects and replies inside them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use agent_rpc::notifications::Format;
use agent_rpc::notify::{DvrMac, Notification};
use agent_rpc::plugin::classic::{Device, Devices, SecurityGroupInfo};
use agent_rpc::plugin::{DeviceListReply, DvrSubnet, Filter, TunnelEndpoint};
use agent_rpc::resources::{Membership, Port, Resource};
use agent_rpc::{Listing, RequestContext, ResourceCache, api, fuzzing};
use neutron_types::{PortId, TrunkId};
use serde_json::value::RawValue;
use serde_json::{from_str, json};

const HOST: &str = "here";
const WATCHED: PortId = PortId::from_u128(1);

/// What can be read can be sent on, and is then read alike.
pub(crate) fn envelopes(input: &[u8]) -> bool {
    let plain = |(name, value): (String, Box<RawValue>)| (name, value.get().to_owned());
    let request = fuzzing::open_request(input).map_err(crate::assert_one_line).ok();
    if let Some((method, args)) = &request {
        let again = fuzzing::open_request(&fuzzing::seal_request(method, args).unwrap());
        assert_eq!(again.ok().map(plain), request.clone().map(plain));
    }
    if let Ok(context) = fuzzing::open_context(input).map_err(crate::assert_one_line) {
        let again = fuzzing::open_context(&fuzzing::seal_context(&context).unwrap()).unwrap();
        assert_same_identity(&again, &context);
        assert_eq!(again.auth_token(), context.auth_token());
    }
    let reply = fuzzing::open_reply(input);
    if let Ok(Some(reply)) = &reply {
        let again = fuzzing::open_reply(&fuzzing::seal_reply(&reply.0, &reply.1).unwrap());
        assert_eq!(again.unwrap().map(plain), Some(plain(reply.clone())));
    }
    request.is_some() || reply.is_ok()
}

/// A notification that can be read can be sent on in either format, and then reads alike, but for
/// the secrets in its context.
pub(crate) fn notifications(input: &[u8]) -> bool {
    [Format::V1, Format::V2].into_iter().all(|format| {
        let Ok(first) = fuzzing::relay_notification(input, format).map_err(crate::assert_one_line)
        else {
            return false;
        };
        let second = fuzzing::relay_notification(&first.body, format).unwrap();
        assert_eq!(second.fields, first.fields);
        assert_same_identity(&second.context, &first.context);
        assert_eq!(second.context.get("auth_token"), None);
        // Times are written in whole microseconds.
        if let (Some(first), Some(second)) = (first.timestamp, second.timestamp) {
            assert_eq!(first.duration_since(second).unwrap().as_micros(), 0);
        }
        true
    })
}

/// Whole contexts are not compared, as a floating-point number may change in its last digit.
fn assert_same_identity(a: &RequestContext, b: &RequestContext) {
    let ids = [RequestContext::request_id, RequestContext::user_id, RequestContext::project_id];
    assert!(ids.iter().all(|id| id(a) == id(b)));
    assert!(a.roles().eq(b.roles()) && a.is_admin() == b.is_admin());
    assert!(!format!("{a:?}").contains('\n'));
}

/// Each line is one of these:
/// - a list, which answers every open pull;
/// - `members=` and a result of `get_ports`, which later pulls of members get too;
/// - another name, `=`, and a [`reply`];
/// - a message for either agent.
pub(crate) fn objects(input: &[u8]) -> bool {
    let mut cache = ResourceCache::new(HOST).with_qos().with_subnets().with_port_details();
    cache.watch_port(WATCHED);
    let mut members = Vec::new();
    let mut all_read = true;
    for line in String::from_utf8_lossy(input).lines() {
        let before = ports(&cache);
        let mut announced = BTreeSet::new();
        if line.starts_with('[') {
            let pulled = fuzzing::pulled(line.as_bytes());
            all_read &= !pulled.is_empty();
            settle(&mut cache, &pulled, &members);
        } else if let Some(result) = line.strip_prefix("members=") {
            members = memberships(result);
            all_read &= !members.is_empty();
        } else if let Some(read) = line.split_once('=').and_then(|(name, text)| reply(name, text)) {
            all_read &= read;
        } else {
            let body = json!({"oslo.version": "2.0", "oslo.message": line}).to_string();
            match fuzzing::notification(body.as_bytes()).map_err(crate::assert_one_line) {
                Ok(Notification::Pushes(pushes)) => {
                    for push in pushes {
                        cache.apply_push(push.clone());
                        announced.extend(cache.take_changes().ports);
                        let once = ports(&cache);
                        cache.apply_push(push);
                        assert_eq!(ports(&cache), once, "a repeated push counted");
                    }
                }
                Ok(_) => {}
                Err(()) => all_read &= fuzzing::dhcp_event(body.as_bytes()).is_ok(),
            }
        }
        announced.extend(cache.take_changes().ports);
        let after = ports(&cache);
        for id in before.keys().chain(after.keys()) {
            assert!(
                before.get(id) == after.get(id) || announced.contains(id),
                "{id} changed unseen"
            );
        }
        for (&id, port) in &after {
            assert!(id == WATCHED || port.concerns(HOST), "{id} is another host's");
        }
    }
    settle(&mut cache, &[], &members);
    assert!(cache.is_complete(WATCHED));
    all_read
}

/// No port is passed over unreported, and what the cache searches is sorted.
fn memberships(result: &str) -> Vec<Resource> {
    let Ok(listing) = from_str::<Listing<Membership>>(result) else { return Vec::new() };
    let sent = from_str::<Vec<&RawValue>>(result).unwrap().len();
    assert_eq!(listing.items.len() + listing.malformed.len(), sent);
    listing.malformed.iter().for_each(crate::assert_one_line);
    for Membership { groups, member, .. } in &listing.items {
        assert!(groups.is_sorted() && member.addresses.is_sorted() && member.pairs.is_sorted());
    }
    listing.items.into_iter().map(Resource::Membership).collect()
}

/// Whether the result of a call to the plugin is read whole, or `None` for an unknown name.
fn reply(name: &str, result: &str) -> Option<bool> {
    fn whole<T>(listing: &Listing<T>) -> bool {
        listing.malformed.iter().for_each(crate::assert_one_line);
        listing.malformed.is_empty()
    }
    Some(match name {
        "ports" => from_str::<Listing<api::Port>>(result).is_ok_and(|ports| whole(&ports)),
        "subports" => from_str::<HashMap<TrunkId, Listing<api::Port>>>(result)
            .is_ok_and(|trunks| trunks.values().all(whole)),
        "tunnels" => from_str::<Listing<TunnelEndpoint>>(result).is_ok_and(|ends| whole(&ends)),
        "reported" => from_str::<DeviceListReply>(result).is_ok(),
        "dvr_macs" => from_str::<Vec<DvrMac>>(result).is_ok(),
        "dvr_subnet" => from_str::<DvrSubnet>(result).is_ok(),
        "device" => from_str::<Device>(result).is_ok(),
        "devices" => from_str::<Devices>(result).is_ok(),
        "group_info" => from_str::<SecurityGroupInfo>(result).inspect(read_remotes).is_ok(),
        _ => return None,
    })
}

/// Remote addresses are parsed only when they are asked for.
fn read_remotes(info: &SecurityGroupInfo) {
    for rule in info.security_groups.values().flatten() {
        let members = rule.remote_group_id.into_iter().flat_map(|id| info.members(id));
        let addresses = rule.remote_address_group_id.into_iter().flat_map(|id| info.addresses(id));
        members.chain(addresses).for_each(crate::assert_one_line);
    }
}

fn ports(cache: &ResourceCache) -> BTreeMap<PortId, Port> {
    cache.ports().map(|port| (port.id, port.clone())).collect()
}

/// Whatever the server answers, the cache runs out of questions.
fn settle(cache: &mut ResourceCache, answer: &[Resource], members: &[Resource]) {
    for _ in 0..100 {
        if cache.is_settled() {
            return;
        }
        for request in cache.next_pulls() {
            let more = if matches!(request.filter(), Filter::Members(_)) { members } else { &[] };
            cache.apply_pull(request, Ok([answer, more].concat()));
        }
    }
    panic!("the cache keeps pulling");
}
