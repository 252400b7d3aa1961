//! A port's `extra_dhcp_opts`.
//!
//! Neutron passes a tenant's text on to dnsmasq, so dnsmasq's syntax is in effect the API's:
//! `tag:!ipxe,67` is a boot file for every client but iPXE.

mod catalogue;
mod value;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use agent_rpc::api::DhcpOption;

use self::catalogue::Kind;
pub(super) use self::catalogue::NEXT_SERVER;
use super::client::octets;
use super::layout::LONGEST_PART;

const NAME_SERVERS_V4: u16 = 6;
const NAME_SERVERS_V6: u16 = 23;
const VENDOR_SPECIFIC: u16 = 43;
const VENDOR_IDENTIFYING: u16 = 125;
const END: u8 = 255;
/// The longest option that leaves room for the rest of a reply in IPv6's least MTU.
const LONGEST: usize = 1024;

/// Options' values, by their codes.
pub(super) type Values = BTreeMap<u16, Vec<u8>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    V4,
    V6,
}

/// What a request shows of its client.
#[derive(Debug, Default)]
pub(super) struct Traits<'a> {
    pub(super) tags: Vec<&'static str>,
    pub(super) vendor_class: &'a [u8],
}

/// The addresses that stand in for dnsmasq's own, which a port's option can ask for.
#[derive(Debug)]
pub(super) struct Server<'a> {
    /// The one that the client knows the server by.
    pub(super) address: IpAddr,
    /// Those at which this host answers DNS, of either family.
    pub(super) name_servers: &'a [IpAddr],
}

/// An extra option that could be read.
#[derive(Debug)]
struct Extra<'a> {
    /// Each tag, and whether the client must have it or lack it.
    tags: Vec<(&'a str, bool)>,
    parent: Option<Parent<'a>>,
    code: u16,
    kind: Kind,
    value: Vec<u8>,
}

/// The DHCPv4 option that another is inside.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Parent<'a> {
    Option(u8),
    /// Option 43, for clients whose vendor class has this text.
    Vendor(&'a str),
    /// Option 125, under this enterprise number.
    Enterprise(u32),
}

/// Why an option is left out.
type Refusal = &'static str;

/// Puts a port's options for this client over the `values` that it has already. An empty one
/// takes its option away.
pub(super) fn apply(
    options: &[DhcpOption],
    family: Family,
    client: &Traits<'_>,
    server: &Server<'_>,
    values: &mut Values,
) {
    let own = options.iter().filter(|option| Family::of(option) == family);
    let mut extras = Vec::from_iter(own.filter_map(|option| Extra::parse(option).ok()));
    extras.retain(|extra| extra.suits(client));
    // The last wins, so it should be the most particular.
    extras.sort_by_key(|extra| extra.tags.len());

    let mut nested = BTreeMap::<(u16, Option<u32>), Values>::new();
    for Extra { parent, code, kind, mut value, .. } in extras {
        if kind == Kind::Addresses && code != NEXT_SERVER {
            value = server.fill_in(family, code, &value);
        }
        let values = match parent {
            None => &mut *values,
            Some(Parent::Option(parent)) => nested.entry((parent.into(), None)).or_default(),
            Some(Parent::Vendor(_)) => nested.entry((VENDOR_SPECIFIC, None)).or_default(),
            Some(Parent::Enterprise(number)) => {
                nested.entry((VENDOR_IDENTIFYING, Some(number))).or_default()
            }
        };
        values.insert(code, value);
    }
    for ((parent, enterprise), children) in nested {
        let children = children
            .into_iter()
            .flat_map(|(code, value)| [code as u8, value.len() as u8].into_iter().chain(value));
        let mut bytes = Vec::from_iter(children);
        match enterprise {
            // An enterprise's options have one byte for their length.
            Some(_) if bytes.len() > LONGEST_PART => {}
            Some(number) => {
                let header = number.to_be_bytes().into_iter().chain([bytes.len() as u8]);
                values.entry(parent).or_default().extend(header.chain(bytes));
            }
            None => {
                bytes.push(END);
                values.insert(parent, bytes);
            }
        }
    }
    values.retain(|_, value| (1..=LONGEST).contains(&value.len()));
}

/// The names of the options that no client can be given, each with the reason.
pub(super) fn refusals(options: &[DhcpOption]) -> impl Iterator<Item = (&str, Refusal)> {
    // The port already says who the client is, so a client id has nothing to add.
    let options = options.iter().filter(|it| !matches!(&*it.opt_name, "client-id" | "61"));
    options.filter_map(|option| Some((&*option.opt_name, Extra::parse(option).err()?)))
}

impl Family {
    fn of(option: &DhcpOption) -> Self {
        if option.ip_version == 6 { Self::V6 } else { Self::V4 }
    }

    fn look_up(self, name: &str) -> Result<(u16, Kind), Refusal> {
        let (known, reserved, highest) = match self {
            Self::V4 => (catalogue::V4, catalogue::RESERVED_V4, NEXT_SERVER),
            Self::V6 => (catalogue::V6, catalogue::RESERVED_V6, u16::MAX),
        };
        let number = name.parse().ok().filter(|&number| number <= highest);
        let entry = known.iter().find(|it| Some(it.0) == number || it.1.eq_ignore_ascii_case(name));
        match (entry, number) {
            (Some(&(code, _, kind)), _) => Ok((code, kind)),
            (None, Some(code)) if reserved.contains(&code) => Err("the protocol itself uses it"),
            (None, Some(code)) => Ok((code, Kind::Guess)),
            (None, None) => Err("there is no such option"),
        }
    }
}

impl Server<'_> {
    /// An option's addresses, with the server's own in place of each that means it.
    fn fill_in(&self, family: Family, code: u16, addresses: &[u8]) -> Vec<u8> {
        let (width, name_servers) = match family {
            Family::V4 => (4, NAME_SERVERS_V4),
            Family::V6 => (16, NAME_SERVERS_V6),
        };
        let mut own =
            if code == name_servers { self.name_servers.to_vec() } else { vec![self.address] };
        own.retain(|address| address.is_ipv4() == (family == Family::V4));
        let own = octets(own);
        let each = addresses.chunks(width).map(|it| if means_server(it) { &own } else { it });
        each.flatten().copied().collect()
    }
}

/// dnsmasq reads `0.0.0.0` and `::` as its own address, and `fd00::` and `fe80::` as that of their scope.
fn means_server(address: &[u8]) -> bool {
    let scopes = [0xfd00, 0xfe80].map(|prefix| Ipv6Addr::new(prefix, 0, 0, 0, 0, 0, 0, 0).octets());
    address.iter().all(|&byte| byte == 0) || scopes.iter().any(|scope| scope == address)
}

impl<'a> Extra<'a> {
    fn parse(option: &'a DhcpOption) -> Result<Self, Refusal> {
        const BAD_NAME: Refusal = "its name is not tags followed by an option";
        let family = Family::of(option);
        let mut fields = option.opt_name.split(',');
        let name = fields.next_back().unwrap_or_default();
        let (mut tags, mut parent) = (Vec::new(), None);
        for field in fields {
            match field.split_once(':').ok_or(BAD_NAME)? {
                ("tag", tag) => {
                    tags.push(tag.strip_prefix('!').map_or((tag, true), |it| (it, false)))
                }
                _ if family == Family::V6 || parent.is_some() => return Err(BAD_NAME),
                ("encap", code) => match family.look_up(code)? {
                    (NEXT_SERVER, _) => return Err(BAD_NAME),
                    (code, _) => parent = Some(Parent::Option(code as u8)),
                },
                ("vendor", class) => parent = Some(Parent::Vendor(class)),
                ("vi-encap", number) => {
                    parent = Some(Parent::Enterprise(number.parse().map_err(|_| BAD_NAME)?))
                }
                _ => return Err(BAD_NAME),
            }
        }
        let (code, kind) = match parent {
            None => family.look_up(name)?,
            Some(_) => {
                let code = name.parse().ok().filter(|code| (1..END).contains(code));
                (code.ok_or(BAD_NAME)?.into(), Kind::Guess)
            }
        };
        let value = value::encode(kind, family, &option.opt_value);
        let value = value.ok_or("its value is not of the option's type")?;
        if value.len() > if parent.is_some() { LONGEST_PART } else { LONGEST } {
            return Err("its value is too long");
        }
        Ok(Self { tags, parent, code, kind, value })
    }

    fn suits(&self, client: &Traits<'_>) -> bool {
        let is_its_vendor = match self.parent {
            Some(Parent::Vendor(class)) => {
                String::from_utf8_lossy(client.vendor_class).contains(class)
            }
            _ => true,
        };
        let has = |tag| tag == "known" || client.tags.contains(&tag);
        is_its_vendor && self.tags.iter().all(|&(tag, is_wanted)| has(tag) == is_wanted)
    }
}
