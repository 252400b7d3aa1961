//! The alert rules and the dashboards, under `promtool` and a real Prometheus.

use std::path::{Path, PathBuf};

use neutron_lab::{Agent, Cloud, Host, Ini, Node, Signal, Switch, eventually};
use serde_json::{Value, json};

use crate::{Tool, dhcp_network, firewall, http_port};

const AGENTS: [Agent; 2] = [Agent::Ovs, Agent::Dhcp];
const ADDRESS: &str = "127.0.0.1:9090";

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../packaging/monitoring").join(name)
}

fn rules(agent: Agent) -> PathBuf {
    shipped(&format!("{}.rules.yml", agent.name()))
}

#[test]
fn each_alert_fires_when_it_should_and_not_otherwise() {
    let node = Node::new("machine");
    for agent in AGENTS {
        let cases = shipped(&format!("tests/{}.yml", agent.name()));
        node.sh(&format!("promtool check rules --lint-fatal {} >&2", rules(agent).display()));
        node.sh(&format!("promtool test rules {} >&2", cases.display()));

        let names = |file: &Path, key: &str| {
            let text = std::fs::read_to_string(file).unwrap();
            Vec::from_iter(text.lines().filter_map(|it| Some(it.split_once(key)?.1.to_owned())))
        };
        let alerts = names(&rules(agent), "- alert: ");
        assert_eq!(alerts, names(&cases, "- alertname: "));
        let guide = include_str!("../../../docs/monitoring.md");
        for alert in alerts {
            let (_, name) = alert.split_once("Agent").unwrap();
            assert!(guide.contains(&format!("`{name}`")), "the guide lacks {alert}");
        }
    }
}

struct Prometheus<'a>(&'a Host);

impl<'a> Prometheus<'a> {
    /// Its jobs have names that the rules do not know.
    fn start(host: &'a Host) -> Self {
        let job = |agent: Agent| {
            let targets = [format!("127.0.0.1:{}", http_port(agent))];
            json!({"job_name": agent.name(), "static_configs": [{"targets": targets}]})
        };
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": AGENTS.map(rules),
            "scrape_configs": AGENTS.map(job),
        });
        let config = host.write("prometheus.yml", config.to_string());
        let (config, data) = (config.display(), host.dir().join("prometheus"));
        let flags =
            format!("--web.listen-address {ADDRESS} --storage.tsdb.path {}", data.display());
        host.start("prometheus", &format!("prometheus --config.file {config} {flags}"));
        host.wait_log("prometheus", "Server is ready to receive web requests");
        Self(host)
    }

    #[track_caller]
    fn get(&self, path: &str, query: &str) -> Value {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build();
        let request = config.new_agent().get(format!("http://{ADDRESS}/api/v1/{path}"));
        let mut reply = self.0.netns().enter(|| request.query("query", query).call()).unwrap();
        let text = reply.body_mut().read_to_string().unwrap();
        let mut answer: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(answer["status"], "success", "{query}: {text}");
        answer["data"].take()
    }

    #[track_caller]
    fn wait_for_series(&self, query: &str) {
        eventually(&format!("a result of {query}"), || {
            self.get("query", query)["result"] != json!([])
        });
    }

    fn rules(&self) -> Vec<Value> {
        let groups = self.get("rules", "")["groups"].take();
        items(&groups).flat_map(|group| items(&group["rules"])).cloned().collect()
    }

    /// The critical alerts that are pending or firing. A busy machine may well earn a warning.
    fn active(&self) -> Vec<String> {
        let active = self
            .rules()
            .into_iter()
            .filter(|rule| rule["state"] != "inactive" && rule["labels"]["severity"] == "critical");
        active.map(|rule| rule["name"].as_str().unwrap().to_owned()).collect()
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each of our metrics that a query names, with its label matchers.
fn selectors(query: &str) -> impl Iterator<Item = &str> {
    query.match_indices("neutron_").map(|(start, _)| {
        let rest = &query[start..];
        let name = rest.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(rest.len());
        let has_matchers = rest[name..].starts_with('{');
        &rest[..if has_matchers { rest.find('}').unwrap() + 1 } else { name }]
    })
}

/// A dashboard's queries, as Grafana would send them for all hosts.
fn dashboard_queries(agent: Agent) -> Vec<String> {
    let text = std::fs::read_to_string(shipped(&format!("{}.dashboard.json", agent.name())));
    let text = text.unwrap().replace("$instance", ".*").replace("$__rate_interval", "5m");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let variables = items(&dashboard["templating"]["list"]).filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?;
        Some(arguments.split_once(',')?.0)
    });
    targets.map(|it| it["expr"].as_str().unwrap()).chain(variables).map(String::from).collect()
}

#[test]
fn every_query_finds_its_series_and_real_faults_raise_their_alerts() {
    let cloud = Cloud::attach();
    let host = cloud.host();
    let prometheus = Prometheus::start(&host);
    Tool::ready(&host, Agent::Ovs, &firewall("openvswitch"));
    Tool::ready(&host, Agent::Dhcp, &Ini::new());
    let (network, provider) =
        (dhcp_network(&cloud, "10.0.0.0/24"), cloud.network("vlan", "10.1.0.0/24"));
    host.serve_dhcp(&network);
    let _guests = [&network, &provider].map(|network| host.boot_vm(network, json!({})));

    let panels = AGENTS.map(dashboard_queries).concat();
    let alerts = Vec::from_iter(prometheus.rules().into_iter().map(|mut it| it["query"].take()));
    assert!(panels.len() > 30 && alerts.len() > 20, "{panels:?} {alerts:?}");
    panels.iter().for_each(|query| prometheus.wait_for_series(query));
    let queries = panels.iter().map(String::as_str).chain(alerts.iter().filter_map(Value::as_str));
    for selector in queries.flat_map(selectors) {
        // That check exists only while it fails, which the runtime's own tests show.
        prometheus.wait_for_series(selector.trim_end_matches("{check=\"loop\"}"));
    }
    eventually("every rule to be healthy and quiet", || {
        prometheus.rules().iter().all(|it| it["health"] == "ok") && prometheus.active().is_empty()
    });

    host.stop(Agent::Dhcp.name(), Signal::SIGTERM);
    eventually("one alert", || prometheus.active() == ["NeutronDhcpAgentDown"]);
    host.stop(Switch::OVSDB, Signal::SIGKILL);
    eventually("another", || prometheus.active().contains(&"NeutronOvsAgentNotReady".into()));
}
