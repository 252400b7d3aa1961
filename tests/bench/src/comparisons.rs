//! What idle OVS agents' comparisons cost the real server.
//!
//! An agent makes one every minute or so, which the server's own idling would drown. So they are
//! made here many times over, through the agent's own library.

use std::time::Duration;

use agent_rpc::cache::Depth;
use agent_rpc::{PluginClient, ResourceCache, Settings, Transport};
use futures_util::future::join_all;
use neutron_lab::{Cloud, Controller, Ini};

use crate::figure::{Figure, Target, Unit};
use crate::report::{Report, Sheet, Side, progress};
use crate::tenant::{Placement, Tenant};
use crate::usage;

const REPEATS: u32 = 20;
/// Calls that overlap cost more, as the server's threads then contend for one interpreter.
const SPACING: Duration = Duration::from_millis(400);
/// The mean times between comparisons, with the default `comparison_interval`.
const RECENT_EVERY: Duration = Duration::from_millis(62_500);
const WHOLE_EVERY: Duration = Duration::from_secs(450);

/// One host's share of a cloud.
struct Size {
    /// How many networks it has, and as many security groups.
    tenants: usize,
    /// For each of those, its ports on the host, and in all.
    local: usize,
    members: usize,
}

const SIZES: [Size; 2] =
    [Size { tenants: 5, local: 10, members: 100 }, Size { tenants: 20, local: 10, members: 250 }];

pub(crate) fn run(report: &mut Report) {
    report.measure("Comparisons with the server", Side::Ours, |sheet| {
        let cloud = Cloud::private(&Ini::new(), &Ini::new());
        for size in &SIZES {
            progress("  filling the database");
            let tenants = Vec::from_iter((0..size.tenants).map(|_| tenant(&cloud, size)));
            cloud.controller().netns().enter(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.expect("a runtime").block_on(measure(&cloud, &tenants, sheet));
            });
        }
    });
}

fn tenant(cloud: &Cloud, size: &Size) -> Tenant {
    let placement = Placement { ports: size.members, first_host: 0, hosts: 1 };
    let mut tenant = Tenant::create(cloud, "vxlan", &placement);
    tenant.ports.truncate(size.local);
    tenant
}

async fn measure(cloud: &Cloud, tenants: &[Tenant], sheet: &mut Sheet<'_>) {
    let settings = Settings::new(cloud.transport_url().parse().expect("the lab's URL"));
    let transport = Transport::connect(settings).expect("usable settings");
    let plugin = PluginClient::new(&transport, "bench", "bench");
    let server = cloud.controller();
    let cpu = || usage::cpu(server, Controller::RPC) + usage::cpu(server, Controller::DATABASE);

    let mut cache = ResourceCache::new("bench");
    let ports = tenants.iter().flat_map(|tenant| &tenant.ports);
    ports.for_each(|&(port, _)| cache.watch_port(port));
    let mut pulling = Duration::ZERO;
    // The first time, the server compiles its queries.
    for _ in 0..2 {
        cache.invalidate();
        let before = cpu();
        while !cache.is_settled() {
            for request in cache.next_pulls() {
                let pulled = plugin.pull(&request).await.expect("a pull");
                cache.apply_pull(request, Ok(pulled));
            }
        }
        pulling = cpu() - before;
    }

    let networks = Vec::from_iter(tenants.iter().map(|it| it.network));
    let mut cost = async |depth| {
        let comparison = cache.comparison(depth);
        let compare = async || {
            if depth == Depth::Whole {
                let changed = plugin.changed_ports(&networks, WHOLE_EVERY).await;
                assert_eq!(changed.expect("the changed ports").items, []);
            }
            plugin.compare(&comparison).await.expect("a comparison")
        };
        cache.apply_comparison(&comparison, &compare().await);
        assert!(cache.is_settled(), "nothing has changed");
        let before = cpu();
        join_all((0..REPEATS).map(async |n| {
            tokio::time::sleep(n * SPACING).await;
            compare().await
        }))
        .await;
        (cpu() - before) / REPEATS
    };
    let (recent, whole) = (cost(Depth::Recent).await, cost(Depth::Whole).await);

    let host = format!("{} ports", cache.ports().count());
    sheet.record(Figure::time(format!("{host}: pulling everything"), pulling));
    sheet.record(Figure::time(format!("{host}: a recent comparison"), recent));
    sheet.record(Figure::time(format!("{host}: a whole comparison"), whole));
    let share = recent.div_duration_f64(RECENT_EVERY) + whole.div_duration_f64(WHOLE_EVERY);
    let figure = Figure::new(format!("{host}: 1,000 hosts, of a core"), Unit::Percent, 1e5 * share);
    sheet.record(figure.target(Target::AtMost(100.0)));
}
