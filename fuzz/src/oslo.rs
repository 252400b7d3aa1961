//! oslo.messaging's envelopes, and the notifications and objects inside them.

use std::collections::{BTreeMap, BTreeSet};

use agent_rpc::notify::Notification;
use agent_rpc::resources::{Port, Resource};
use agent_rpc::{ResourceCache, fuzzing};
use neutron_types::PortId;
use serde_json::json;
use serde_json::value::RawValue;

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
    let reply = fuzzing::open_reply(input);
    if let Ok(Some(reply)) = &reply {
        let again = fuzzing::open_reply(&fuzzing::seal_reply(&reply.0, &reply.1).unwrap());
        assert_eq!(again.unwrap().map(plain), Some(plain(reply.clone())));
    }
    request.is_some() || reply.is_ok()
}

/// Each line is a message for either agent or, if it is a list, the answer to every open pull.
pub(crate) fn objects(input: &[u8]) -> bool {
    let mut cache = ResourceCache::new(HOST).with_qos();
    cache.watch_port(WATCHED);
    let mut all_read = true;
    for line in String::from_utf8_lossy(input).lines() {
        let before = ports(&cache);
        let mut announced = BTreeSet::new();
        if line.starts_with('[') {
            let pulled = fuzzing::pulled(line.as_bytes());
            all_read &= !pulled.is_empty();
            settle(&mut cache, &pulled);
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
    settle(&mut cache, &[]);
    assert!(cache.is_complete(WATCHED));
    all_read
}

fn ports(cache: &ResourceCache) -> BTreeMap<PortId, Port> {
    cache.ports().map(|port| (port.id, port.clone())).collect()
}

/// Whatever the server answers, the cache runs out of questions.
fn settle(cache: &mut ResourceCache, answer: &[Resource]) {
    for _ in 0..100 {
        if cache.is_settled() {
            return;
        }
        for request in cache.next_pulls() {
            cache.apply_pull(request, Ok(answer.to_vec()));
        }
    }
    panic!("the cache keeps pulling");
}
