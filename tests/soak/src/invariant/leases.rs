//! Every enabled guest gets a lease, with its own address and the present options.

use super::{Invariant, Verdict};
use crate::site::Site;
use crate::tenant::Tenant;

/// Returns how many leases were given.
pub(crate) fn check(site: &Site, tenant: &Tenant) -> Verdict<usize> {
    let guests = Vec::from_iter(tenant.model.guests.iter().filter(|(_, guest)| guest.is_enabled));
    for &(&id, guest) in &guests {
        let nameserver = tenant.model.networks[&guest.network].nameserver;
        let wanted = [Some(guest.ip.to_string()), Some(nameserver.to_string())];
        let wanted = (wanted, guest.boot_file.as_ref());
        site.expect(Invariant::Leases, || {
            let lease = tenant.vm(id).try_lease().ok_or_else(|| format!("{id:?} gets no lease"))?;
            // The boot file comes as an option or in the header, which have different names.
            let boot_file = lease.get("bootfile").or(lease.get("boot_file"));
            let found = (["ip", "dns"].map(|name| lease.get(name).cloned()), boot_file);
            match found == wanted {
                true => Ok(()),
                false => Err(format!("{id:?} is given {found:?} in place of {wanted:?}")),
            }
        })?;
    }
    Ok(guests.len())
}
