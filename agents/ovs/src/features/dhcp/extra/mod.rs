//! A port's `extra_dhcp_opts`.
//!
//! Neutron passes a tenant's text on to dnsmasq, so dnsmasq's syntax is in effect the API's:
//! `tag:!ipxe,67` is a boot file for every client but iPXE.

mod catalogue;
mod value;

use std::collections::BTreeMap;

use agent_rpc::api::DhcpOption;

use self::catalogue::Kind;
pub(super) use self::catalogue::NEXT_SERVER;

const VENDOR_SPECIFIC: u16 = 43;
const VENDOR_IDENTIFYING: u16 = 125;
const END: u8 = 255;
/// The longest DHCPv4 option. Too few clients can join the parts of a longer one.
pub(super) const LONGEST_V4: usize = 255;
/// The longest DHCPv6 option that leaves room for the rest of a reply in the least MTU.
const LONGEST_V6: usize = 1024;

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

/// An extra option that could be read.
#[derive(Debug)]
struct Extra<'a> {
    /// Each tag, and whether the client must have it or lack it.
    tags: Vec<(&'a str, bool)>,
    parent: Option<Parent<'a>>,
    code: u16,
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
    values: &mut Values,
) {
    let own = options.iter().filter(|option| Family::of(option) == family);
    let mut extras = Vec::from_iter(own.filter_map(|option| Extra::parse(option).ok()));
    extras.retain(|extra| extra.suits(client));
    // The last wins, so it should be the most particular.
    extras.sort_by_key(|extra| extra.tags.len());

    let mut nested = BTreeMap::<(u16, Option<u32>), Values>::new();
    for Extra { parent, code, value, .. } in extras {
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
    values.retain(|_, value| (1..=family.longest()).contains(&value.len()));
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

    fn longest(self) -> usize {
        if self == Self::V4 { LONGEST_V4 } else { LONGEST_V6 }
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
        if value.len() > family.longest() {
            return Err("its value is too long");
        }
        Ok(Self { tags, parent, code, value })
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
