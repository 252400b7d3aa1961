//! Who is behind each provider address, in the form of a haproxy map.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use agent_rpc::resources::Port;
use agent_runtime::Secret;
use data_encoding::HEXLOWER;
use hmac::{Hmac, Mac};
use net_support::Gather;
use sha2::Sha256;

/// The headers that tell Nova who asks, in the order of an [`Entry`]'s fields.
pub(super) const HEADERS: [&str; 4] =
    ["X-Instance-ID", "X-Tenant-ID", "X-Instance-ID-Signature", "X-Forwarded-For"];
/// The entry of an address that stands for nobody at present.
pub(super) const NOBODY: &str = "nobody";

pub(super) type Table = BTreeMap<IpAddr, Entry>;

/// The values of the [`HEADERS`], between commas.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Entry(String);

/// An instance's id, its project's, and the signature by which Nova believes them.
pub(super) struct Identity(String);

impl Identity {
    pub(super) fn of(port: &Port, secret: &Secret) -> Result<Self, &'static str> {
        let project = port.details.as_ref().map_or("", |details| &details.project_id);
        // A tenant chooses the device id, and it passes through haproxy's command line into a header.
        let is_id = |text: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            (1..=255).contains(&text.len()) && text.chars().all(is_plain)
        };
        if !is_id(&port.device_id) {
            return Err("its device_id is not an instance's id");
        }
        if !is_id(project) {
            return Err("its project_id is not a project's id");
        }
        let signer = Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes());
        let signer = signer.expect("HMAC takes a key of any length").chain_update(&port.device_id);
        let signature = HEXLOWER.encode(&signer.finalize().into_bytes());
        Ok(Self(format!("{},{project},{signature}", port.device_id)))
    }

    pub(super) fn at(&self, address: IpAddr) -> Entry {
        Entry(format!("{},{address}", self.0))
    }
}

impl Entry {
    pub(super) fn nobody() -> Self {
        Self(NOBODY.into())
    }
}

/// A signature is as good as the instance's metadata.
impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("****")
    }
}

pub(super) fn lines(table: &Table) -> Vec<String> {
    table.iter().map(|(address, Entry(values))| format!("{address} {values}\n")).collect()
}

/// Reads what [`lines`] wrote, and leaves out anything else.
pub(super) fn parse(text: &str) -> Table {
    let entry = |line: &str| {
        let (address, values) = line.split_once(' ')?;
        let is_plain = values.chars().all(|c| c.is_ascii_alphanumeric() || "-._,:".contains(c));
        Some((address.parse().ok().filter(|_| is_plain)?, Entry(values.into())))
    };
    text.lines().filter_map(entry).gather()
}

#[cfg(test)]
mod tests {
    use agent_rpc::resources::PortDetails;
    use neutron_types::{MacAddr, NetworkId, PortId};

    use super::*;

    fn identity(device_id: &str) -> Result<Identity, &'static str> {
        let mut port = Port::new(PortId::from_u128(1), NetworkId::from_u128(2), MacAddr::ZERO);
        let mut details = PortDetails::default();
        details.project_id = "project".into();
        (port.device_id, port.details) = (device_id.into(), Some(details.into()));
        Identity::of(&port, &"secret".parse().unwrap())
    }

    #[test]
    fn a_table_is_signed_and_read_back() {
        let [guest, provider] = ["fe80::1", "240.0.0.2"].map(|text| text.parse().unwrap());
        let table = Table::from([(provider, identity("vm").unwrap().at(guest))]);
        let signature = "81bc87738c9897e97d70c4e73adfc4931e1366457d2a4daee8d7d72103818dea";
        assert_eq!(lines(&table), [format!("240.0.0.2 vm,project,{signature},fe80::1\n")]);
        assert_eq!(parse(&(lines(&table).concat() + "240.0.0.3 a;b\njunk")), table);
    }

    #[test]
    fn a_device_id_cannot_add_a_field_a_line_or_a_command() {
        for id in ["", "a,b", "a b", "a\n240.0.0.2 b", "a;b", "a\r", "%[src]", &"a".repeat(256)] {
            assert!(identity(id).is_err(), "{id:?}");
        }
    }
}
