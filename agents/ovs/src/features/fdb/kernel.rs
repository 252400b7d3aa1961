//! The devices' forwarding databases. Everything here blocks.
//!
//! An entry bears no mark of its owner, and the device's own and the operator's are in the same list.
//! So the agent keeps a record of those that it has made or needed, and deletes no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use agent_runtime::admin::Findings;
use net_support::Gather;
use net_support::netlink::{Error, FdbEntry, Netlink};
use neutron_types::MacAddr;

/// The addresses of each device.
pub(super) type Entries = BTreeMap<String, BTreeSet<MacAddr>>;

#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// The entries that are the agent's now.
    pub(super) owned: Entries,
    /// How many of the wanted entries each device has.
    pub(super) present: BTreeMap<String, usize>,
    /// How many were the agent's already, and had to be added again.
    pub(super) repaired: u64,
    /// By the device, or the file, that is at fault.
    pub(super) faults: BTreeMap<String, String>,
}

/// What one device lacks, and what it has of the agent's that no port needs.
struct Difference {
    link: u32,
    missing: BTreeSet<MacAddr>,
    stale: BTreeSet<MacAddr>,
}

struct Kernel {
    netlink: Netlink,
    entries: Vec<FdbEntry>,
}

impl Kernel {
    fn read() -> Result<Self, Error> {
        let netlink = Netlink::open()?;
        Ok(Self { entries: netlink.fdb_entries()?, netlink })
    }

    /// A device that no port needs may be missing.
    fn compare(
        &self,
        device: &str,
        owned: &Entries,
        wanted: &Entries,
    ) -> Result<Option<Difference>, Error> {
        let link = match wanted.contains_key(device) {
            true => Some(self.netlink.require_link(device)?),
            false => self.netlink.link(device)?,
        };
        let Some(link) = link else { return Ok(None) };
        let has = self.entries.iter().filter(|it| it.link == link.index).map(|it| it.mac).gather();
        let [owned, wanted] = [owned, wanted].map(|of| of.get(device).cloned().unwrap_or_default());
        let (missing, stale) = (&wanted - &has, &(&owned & &has) - &wanted);
        Ok(Some(Difference { link: link.index, missing, stale }))
    }
}

/// Brings the devices up to date. `owned` is the last outcome's, if there has been one.
pub(super) fn reconcile(record: &Path, owned: Option<Entries>, wanted: &Entries) -> Outcome {
    let owned = owned.unwrap_or_else(|| load(record));
    let mut outcome = Outcome { owned: owned.clone(), ..Outcome::default() };
    let kernel = match Kernel::read() {
        Ok(kernel) => kernel,
        Err(error) => {
            outcome.faults.insert(String::new(), error.to_string());
            return outcome;
        }
    };
    // The record comes first, so that a crash leaves no entry that it lacks.
    let mut claimed = owned.clone();
    wanted.iter().for_each(|(name, macs)| claimed.entry(name.clone()).or_default().extend(macs));
    let saved = save(record, &claimed);

    for device in claimed.keys() {
        if let Err(error) = update(&kernel, device, &owned, wanted, &mut outcome) {
            outcome.faults.insert(device.clone(), format!("device {device}: {error}"));
        }
    }
    outcome.owned.retain(|_, macs| !macs.is_empty());
    if let Err(error) = saved.and_then(|()| save(record, &outcome.owned)) {
        let path = record.display();
        outcome.faults.insert(path.to_string(), format!("cannot write {path}: {error}"));
    }
    outcome
}

/// An entry that the device refuses costs no other. The error is the first.
fn update(
    kernel: &Kernel,
    device: &str,
    owned: &Entries,
    wanted: &Entries,
    outcome: &mut Outcome,
) -> Result<(), Error> {
    outcome.present.insert(device.into(), 0);
    let Some(Difference { link, missing, stale }) = kernel.compare(device, owned, wanted)? else {
        outcome.owned.remove(device);
        return Ok(());
    };
    let (mut present, mut result) = (wanted.get(device).cloned().unwrap_or_default(), Ok(()));
    let mut undeleted = BTreeSet::new();
    // Deleting comes first, as the card may be full.
    for mac in stale {
        let deleted = kernel.netlink.delete_fdb_entry(FdbEntry { link, mac });
        undeleted.extend(deleted.is_err().then_some(mac));
        result = result.and(deleted);
    }
    for mac in missing {
        let added = kernel.netlink.add_fdb_entry(FdbEntry { link, mac });
        match added {
            Ok(()) => {
                outcome.repaired += u64::from(owned.get(device).is_some_and(|it| it.contains(&mac)))
            }
            Err(_) => drop(present.remove(&mac)),
        }
        result = result.and(added);
    }
    outcome.present.insert(device.into(), present.len());
    outcome.owned.insert(device.into(), &present | &undeleted);
    result
}

/// Says what [`reconcile`] would do.
pub(super) fn preview(record: &Path, wanted: &Entries, findings: &mut Findings) {
    let kernel = match Kernel::read() {
        Ok(kernel) => kernel,
        Err(error) => return findings.problems.push(format!("extension fdb: {error}")),
    };
    let owned = load(record);
    for device in owned.keys().chain(wanted.keys()).gather::<BTreeSet<_>>() {
        match kernel.compare(device, &owned, wanted) {
            Ok(Some(Difference { missing, stale, .. })) if missing.len() + stale.len() > 0 => {
                let (added, deleted) = (missing.len(), stale.len());
                findings.changes.push(format!(
                    "the forwarding entries of {device}: {added} added, {deleted} deleted"
                ));
            }
            Ok(_) => {}
            Err(error) => findings.problems.push(format!("extension fdb: {error}")),
        }
    }
}

/// Each line is a device and an address. What cannot be read claims nothing.
pub(super) fn load(record: &Path) -> Entries {
    let mut entries = Entries::new();
    for line in fs::read_to_string(record).unwrap_or_default().lines() {
        if let Some((device, Ok(mac))) = line.split_once(' ').map(|(name, mac)| (name, mac.parse()))
        {
            entries.entry(device.into()).or_default().insert(mac);
        }
    }
    entries
}

/// The entries do not outlive the kernel, so the record need not reach the disk.
fn save(record: &Path, entries: &Entries) -> io::Result<()> {
    let lines = entries.iter().flat_map(|(name, macs)| macs.iter().map(move |it| (name, it)));
    let text: String = lines.map(|(device, mac)| format!("{device} {mac}\n")).collect();
    if fs::read_to_string(record).unwrap_or_default() == text {
        return Ok(());
    }
    record.parent().map(fs::create_dir_all).transpose()?;
    let draft = record.with_extension("new");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, record))
}
