//! How much of the tracker each zone may have.

use std::collections::BTreeMap;

use net_support::Gather;

/// One part in so many is kept for networks that are yet to come, and for the host itself.
const RESERVE: u64 = 32;
/// Usage counts in steps of one part in so many, so that limits do not move with each connection.
const STEPS: u64 = 64;
/// So many zones can all fill up between two calls, and still leave the others their room.
/// Providing for every zone of a large host would leave none of them room for a burst.
const FLOODS: u64 = 16;

/// The limit of each zone, given what it holds, in a tracker that holds `total` of `capacity`.
/// Call it again as those change.
///
/// Each zone can count on half an equal share, and on room to double as far as a whole one. What
/// nobody claims is dealt out as headroom. No limit is 0, which the kernel takes for none.
pub fn shares<Z: Ord + Copy>(
    capacity: u32,
    total: u32,
    held: &BTreeMap<Z, u32>,
) -> BTreeMap<Z, u32> {
    let (capacity, total) = (u64::from(capacity), u64::from(total));
    let step = (capacity / STEPS).max(1);
    let counted: u64 = held.values().copied().map(u64::from).sum();
    // The kernel goes on counting connections that have ended, until new ones displace them.
    let live = |count: u32| u64::from(count) * total.min(counted) / counted.max(1);
    // The host's own connections, and any from before their zone had a limit.
    let foreign = total.saturating_sub(counted) / step * step;

    let mut pool = capacity.saturating_sub(foreign);
    let mut rivals: Vec<_> = held.iter().map(|(&zone, &count)| (zone, live(count))).collect();
    rivals.sort_by_key(|&(_, count)| count);
    let mut limits = BTreeMap::new();
    // A zone keeps what it holds beyond its limit, so the others divide what is really left.
    while !rivals.is_empty() {
        let usable = pool - (capacity / RESERVE).min(pool.div_ceil(2));
        limits.extend(divide(usable, step, &rivals));
        let over: u64 = rivals
            .extract_if(.., |(zone, count)| *count > limits[zone])
            .map(|(_, count)| count)
            .sum();
        if over == 0 {
            break;
        }
        pool = pool.saturating_sub(over);
    }
    let finish = |(zone, limit): (Z, u64)| {
        let (count, live) = (u64::from(held[&zone]), live(held[&zone]));
        // It counts refused ones too, so a zone that is really filling up gets no allowance.
        let ended = if live < limit / 2 { (count - live) / step * step } else { 0 };
        (zone, u32::try_from(limit + ended).unwrap_or(u32::MAX).max(1))
    };
    limits.into_iter().map(finish).gather()
}

/// `zones` are in ascending order of what they hold.
fn divide<Z: Copy>(usable: u64, step: u64, zones: &[(Z, u64)]) -> Vec<(Z, u64)> {
    let count = zones.len() as u64;
    let floor = usable / (2 * count);
    let mut left = usable;
    let mut grants = Vec::new();
    for (&(zone, held), waiting) in zones.iter().zip((1..=count).rev()) {
        let claim = if 2 * held <= floor { floor } else { (2 * held).next_multiple_of(step) };
        let grant = claim.min(left / waiting);
        left -= grant;
        grants.push((zone, grant));
    }
    grants.iter_mut().for_each(|(_, grant)| *grant += left / count.min(FLOODS));
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: u32 = 262_144;

    type Held = BTreeMap<u16, u32>;

    fn limits(held: &Held) -> Held {
        shares(CAPACITY, held.values().sum(), held)
    }

    fn idle(zones: u16) -> Held {
        (0..zones).map(|zone| (zone, 0)).collect()
    }

    /// The zones take all that they may, again and again.
    fn flood(held: &mut Held, zones: impl Iterator<Item = u16> + Clone) {
        for _ in 0..50 {
            let limits = limits(held);
            for zone in zones.clone() {
                held.insert(zone, limits[&zone].max(held[&zone]));
            }
        }
    }

    fn free(held: &Held) -> u32 {
        CAPACITY.checked_sub(held.values().sum()).expect("an overfull tracker")
    }

    #[test]
    fn a_lone_network_loses_only_the_reserve() {
        for held in [0, 1000, CAPACITY / 2, CAPACITY / 32 * 31] {
            assert_eq!(limits(&Held::from([(0, held)]))[&0], CAPACITY / 32 * 31);
        }
    }

    #[test]
    fn floods_leave_every_other_network_its_floor() {
        for (zones, floods) in [(2, 1), (4, 2), (4, 3), (17, 16), (200, 1), (200, 16), (4094, 3)] {
            let mut held = idle(zones);
            flood(&mut held, 0..floods);
            let floor = CAPACITY / 32 * 31 / (2 * u32::from(zones));
            assert!(limits(&held)[&floods] >= floor, "{zones}, {floods}");
            assert!(free(&held) >= floor * u32::from(zones - floods), "{zones}, {floods}");
            assert!(held[&0] >= CAPACITY / 3 / u32::from(floods), "{zones}, {floods}");
        }
    }

    #[test]
    fn latecomers_find_room_even_if_each_floods() {
        let mut held = Held::new();
        for zone in 0..8 {
            held.insert(zone, 0);
            assert!(limits(&held)[&zone].min(free(&held)) >= 32, "{held:?}");
            flood(&mut held, 0..=zone);
        }
    }

    #[test]
    fn two_floods_end_up_even_as_connections_end() {
        let mut held = idle(1);
        flood(&mut held, 0..1);
        held.insert(1, 0);
        for _ in 0..50 {
            held.values_mut().for_each(|count| *count -= *count / 10);
            flood(&mut held, 0..2);
        }
        assert!(held.values().all(|&count| count > CAPACITY / 100 * 45), "{held:?}");
    }

    #[test]
    fn what_others_hold_is_not_given_away() {
        let limit = shares(CAPACITY, CAPACITY / 2, &idle(1))[&0];
        assert_eq!(limit, CAPACITY / 2 - CAPACITY / 32);
        assert_eq!(shares(100, 500, &idle(2)), Held::from([(0, 1), (1, 1)]));
    }

    #[test]
    fn connections_that_have_ended_squeeze_nobody() {
        let limits = shares(CAPACITY, 0, &Held::from([(0, CAPACITY / 4 * 3), (1, 0)]));
        let fresh = super::tests::limits(&idle(2));
        assert_eq!((limits[&0] - CAPACITY / 4 * 3, limits[&1]), (fresh[&0], fresh[&1]));
    }

    #[test]
    fn refused_connections_earn_a_flood_nothing() {
        let limit = shares(CAPACITY, CAPACITY / 4 * 3, &Held::from([(0, CAPACITY), (1, 0)]))[&0];
        assert!(limit < CAPACITY / 4 * 3);
    }

    #[test]
    fn light_use_moves_no_limit() {
        let held = Held::from([(0, 900), (1, 17), (2, 0)]);
        assert_eq!(shares(CAPACITY, 1500, &held), limits(&idle(3)));
    }
}
