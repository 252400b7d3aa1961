//! The dry runs, beside upstream's agents.

use std::time::Duration;

use neutron_lab::{Agent, Cloud, Direction, Host, Ini, Network, Signal, eventually, id, settled};
use serde_json::json;

use crate::{Tool, dhcp_network, firewall, mentions};

const READ_ONLY_CALLS: [&str; 3] = ["has_alive_neutron_server", "bulk_pull", "get_network_info"];

/// The switch's configuration, the files, the daemons, the namespaces and the server's records.
fn snapshot(host: &Host, network: &Network) -> [String; 3] {
    let on_host = host.sh(&format!(
        "list() {{ ovs-vsctl --format=csv --columns=$2 list $1 | sort; }}
         list Open_vSwitch next_cfg,manager_options,other_config,external_ids
         list Bridge name,ports,controller,protocols,fail_mode,other_config,external_ids
         list Port name,tag,trunks,vlan_mode,other_config
         list Interface name,type,options,external_ids
         find {} -printf '%p %T@ %s\\n' | sort
         pgrep -a 'dnsmasq|haproxy'; ip netns; ip -all netns exec ip -4 -brief address",
        host.state_path().display()
    ));
    let (name, network) = (host.name(), &network.id);
    let records = host.cloud().sql(&format!(
        "select ports.id, status, device_id, revision_number from ports
             join standardattributes on standard_attr_id = standardattributes.id
             where network_id = '{network}' order by 1;
         select id, started_at, configurations from agents where host = '{name}' order by 1;
         select * from ml2_vxlan_endpoints where host = '{name}';
         select * from networkdhcpagentbindings where network_id = '{network}'"
    ));
    [on_host, host.all_flows().join("\n"), records]
}

#[test]
fn it_says_what_would_change_and_changes_nothing() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let upstream = [Agent::UpstreamOvs, Agent::UpstreamDhcp];
    upstream.into_iter().for_each(|agent| host.start_agent(agent, &Ini::new()));
    let network = dhcp_network(&cloud, "10.0.0.0/24");
    host.wait_registered(Agent::UpstreamOvs);
    host.serve_dhcp(&network);
    let vm = host.boot_vm(&network, json!({}));
    vm.lease();
    let inactive =
        format!("select id from ports where network_id = '{}' and status != 'ACTIVE'", network.id);
    eventually("the DHCP port to be reported", || cloud.sql(&inactive).is_empty());
    // They keep their ports and queues, but whatever changes from here on is not their doing.
    upstream.into_iter().for_each(|agent| host.signal_group(agent.name(), Signal::SIGSTOP));
    // Their last calls may still be waiting for the server.
    let before = settled(Duration::from_secs(5), || snapshot(&host, &network));

    let (proxy, watch) = (host.broker_proxy(), host.watch_flows());
    let check = |agent, options: Ini| {
        let tool = Tool::new(&host, agent, &options.through(&proxy));
        let (text, (code, findings)) = (tool.text("check"), tool.run("check"));
        assert_eq!(findings["safe"], code == 0);
        assert_eq!(text.ends_with("It is safe to start.\n"), code == 0);
        (code, findings)
    };

    let (code, findings) = check(Agent::Ovs, Ini::new());
    assert!(code == 0 && mentions(&findings["changes"], "the flows of br-int"), "{findings:#}");
    assert!(!mentions(&findings, vm.id()) && mentions(&findings["unpredictable"], "tunnel peers"));
    let (code, findings) = check(Agent::Dhcp, Ini::new());
    assert!(code == 0 && mentions(&findings["unpredictable"], "scheduled"), "{findings:#}");
    let disturbances = ["started", "plugged", "removed", "DHCP port"];
    assert!(!disturbances.iter().any(|it| mentions(&findings["changes"], it)), "{findings:#}");

    let options = Ini::new().set("DEFAULT", "dhcp_lease_duration", 600).set(
        "DEFAULT",
        "force_metadata",
        true,
    );
    let (code, findings) = check(Agent::Dhcp, options);
    let changes = [network.id.as_str(), "dnsmasq would be restarted", "proxy would be started"];
    assert!(code == 0 && changes.iter().all(|it| mentions(&findings["changes"], it)), "{findings}");
    let logs = host.state_path().join("logs");
    let options = Ini::new().set("DEFAULT", "dnsmasq_base_log_dir", logs.display());
    assert!(mentions(&check(Agent::Dhcp, options).1["changes"], "dnsmasq would be restarted"));

    for (agent, section, option, value, culprit) in [
        (Agent::Ovs, "agent", "extensions", "sfc", "sfc"),
        (Agent::Ovs, "agent", "tunnel_types", "gre", vm.id()),
        (Agent::Dhcp, "DEFAULT", "dhcp_driver", "my.Kea", "my.Kea"),
        (Agent::Dhcp, "ovs", "integration_bridge", "br-none", "br-none"),
    ] {
        let (code, findings) = check(agent, Ini::new().set(section, option, value));
        assert!(code == 1 && mentions(&findings["problems"], culprit), "{findings:#}");
    }

    let counts = READ_ONLY_CALLS.map(|method| proxy.requests(Direction::Out, method).len());
    let all = proxy.transcript(Direction::Out).matches(r#""oslo.message":"#).count();
    assert!(!counts.contains(&0) && counts.iter().sum::<usize>() == all, "{counts:?} of {all}");
    assert_eq!(watch.changes(), [""; 0]);
    assert_eq!(snapshot(&host, &network), before);
}

#[test]
fn it_names_what_upstreams_agent_treats_otherwise() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let options = firewall("openvswitch");
    host.start_agent(Agent::UpstreamOvs, &options);
    let network = cloud.network("local", "10.0.0.0/24");
    host.wait_registered(Agent::UpstreamOvs);
    let plain = host.boot_vm(&network, json!({}));
    let check = |options: &Ini| Tool::new(&host, Agent::Ovs, options).run("check");
    let (code, findings) = check(&options);
    assert!(code == 0 && mentions(&findings["differences"], &network.id), "{findings:#}");

    let group = cloud.create("security_group", json!({"stateful": false}));
    let stateless = host.boot_vm(&network, json!({"security_groups": [id(&group)]}));
    let (code, findings) = check(&options);
    assert!(code == 1 && mentions(&findings["problems"], stateless.id()), "{findings:#}");
    assert!(!mentions(&findings, plain.id()), "{findings:#}");
    cloud.create(
        "security_group_rule",
        json!({"security_group_id": id(&group), "direction": "ingress"}),
    );
    let (code, findings) = check(&options);
    assert!(code == 0 && mentions(&findings["differences"], stateless.id()), "{findings:#}");

    let (code, findings) = check(&firewall(""));
    assert!(code == 1 && mentions(&findings["problems"], "filters off 2 ports"), "{findings:#}");
    let refused = options.set("agent", "extensions", "sfc,taas").set("agent", "dscp", 64);
    assert_eq!(check(&refused).1["problems"].as_array().unwrap().len(), 3);
}

#[test]
fn no_subcommand_takes_a_daemons_replies_or_mends_iptables() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let options =
        firewall("iptables_hybrid").set("oslo_messaging_rabbit", "use_queue_manager", true);
    let tool = Tool::ready(&host, Agent::Ovs, &options);
    let network = cloud.network("local", "10.0.0.0/24");
    let [a, b] = [(); 2].map(|()| host.boot_vm(&network, json!({})));

    let proxy = host.broker_proxy();
    Tool::new(&host, Agent::Ovs, &options.through(&proxy)).json("check");
    let (sent, managed) = (proxy.transcript(Direction::Out), format!("reply_{}:", host.name()));
    assert!(sent.contains("reply_") && !sent.contains(&managed));

    // The agent's own check, once a minute, may come between the two.
    let question = format!("explain --from {} --to {}", a.id(), b.id());
    let is_altered = || mentions(&tool.json(&question), "deleted or altered");
    assert!(!is_altered());
    eventually("two answers with no repair between them", || {
        host.sh("ipset flush");
        is_altered() && is_altered()
    });
}
