//! The control plane: MariaDB, RabbitMQ and an unmodified Neutron server, on one node.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;

use super::relay::{Request, Wanted};
use super::remote::Remote;
use super::{Cluster, api, slot};
use crate::ini::Ini;
use crate::namespace::quote;
use crate::node::Node;
use crate::paths::{cache, venv};
use crate::wait::{eventually, within};

/// Start-up imports a great deal of Python, perhaps beside other tests.
const START_UP: Duration = Duration::from_secs(240);
/// Holds the node's folder, so that a recycled process id is never taken for the controller.
const IDENTITY: &str = "/run/lab/controller";

/// The node that runs the database, the broker and the server. It dereferences to that [`Node`].
///
/// In the emulated machine, the node only stands in for the real one outside: it has the same
/// address and management bridge, and passes on connections and queries.
pub struct Controller {
    remote: Option<Remote>,
    cluster: Option<Cluster>,
    node: Node,
}

impl Controller {
    /// The environment variable that tells tests where the shared controller is.
    pub const VARIABLE: &str = "NEUTRON_LAB";
    /// The address on the management network.
    pub const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));
    /// Where the broker listens.
    pub const BROKER_ADDRESS: SocketAddr = SocketAddr::new(Self::IP, 5672);
    /// The daemon name of MariaDB.
    pub const DATABASE: &str = "mariadb";
    /// The daemon name of RabbitMQ.
    pub const BROKER: &str = "rabbitmq";
    /// The daemon name of Neutron's API.
    pub const API: &str = "neutron-api";
    /// The daemon name of Neutron's RPC server.
    pub const RPC: &str = "neutron-rpc";

    /// Starts a controller. The server and every agent read `common`; only the server reads
    /// `server`.
    pub fn start(common: &Ini, server: &Ini) -> Self {
        Self::serve(Self::boot(common), server)
    }

    /// As [`Controller::start`], once `prepare` has started whatever else the server needs.
    pub(super) fn start_after(server: &Ini, prepare: impl FnOnce(&Node)) -> Self {
        let this = Self::boot(&Ini::new());
        prepare(&this);
        Self::serve(this, server)
    }

    /// As [`Controller::start`], with a [`Cluster`] in place of its own broker.
    pub(super) fn start_clustered(common: &Ini, server: &Ini) -> Self {
        let url = Ini::new().set("DEFAULT", "transport_url", Cluster::transport_url(&[0, 1, 2]));
        let mut this = Self::bare(&url.with(common));
        this.cluster = Some(Cluster::start(&this.node));
        Self::serve(this, server)
    }

    fn serve(this: Self, server: &Ini) -> Self {
        let venv = venv();
        let files = [
            this.common_config(),
            this.write("server.ini", this.server_options().with(server).to_string()),
        ]
        .map(|path| path.display().to_string());
        let flags = format!("--config-file {} --config-file {}", files[0], files[1]);

        this.start_database(&flags);
        if this.cluster.is_none() {
            this.wait_broker();
        }
        let venv = venv.display();
        let api = match is_eventlet_server() {
            true => format!("env OS_DEFAULT__API_WORKERS=1 {venv}/bin/neutron-server {flags}"),
            false => format!(
                "env OS_NEUTRON_CONFIG_FILES='{}' uwsgi --plugin python3 --virtualenv {venv} \
                 --module neutron.wsgi.api:application --http-socket {} --need-app \
                 --master --lazy-apps --threads 4 --die-on-term --disable-logging \
                 --buffer-size 65535 --set start-time=%t",
                files.join(";"),
                api::ADDRESS,
            ),
        };
        this.node.start(Self::API, &api);
        this.node.start(Self::RPC, &format!("{venv}/bin/neutron-rpc-server {flags}"));
        this.wait_server();
        // The server loads its policy on first use, and may deny a request that races with that.
        let network = json!({"network": {"project_id": "lab", "provider:network_type": "local"}});
        api::send(this.netns(), "POST", "networks", Some(network)).expect("a first request");
        this
    }

    /// Makes the node and starts its broker, without waiting for that.
    pub(super) fn boot(common: &Ini) -> Self {
        let this = Self::bare(common);
        this.start_broker();
        this
    }

    fn bare(common: &Ini) -> Self {
        let this = Self { remote: None, cluster: None, node: managed_node() };
        fs::write(this.path(IDENTITY), this.dir().as_os_str().as_encoded_bytes())
            .expect("marking the controller");
        this.write("pid", this.pid().to_string());
        this.write("neutron.conf", common_options().with(common).to_string());
        this
    }

    /// Makes the stand-in for a controller outside the emulated machine.
    pub(super) fn stand_in(wanted: Wanted) -> Self {
        let node = managed_node();
        let remote = Remote::open(wanted, &node);
        node.write("neutron.conf", remote.common_config());
        Self { remote: Some(remote), cluster: None, node }
    }

    /// The brokers of a cloud from [`Cloud::clustered`](super::Cloud::clustered).
    #[track_caller]
    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().expect("a clustered cloud")
    }

    pub(super) fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref()
    }

    /// Joins the controller whose folder is `dir`.
    #[track_caller]
    pub fn attach(dir: &Path) -> Self {
        let pid = fs::read_to_string(dir.join("pid")).ok().and_then(|pid| pid.parse().ok());
        let is_it = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/root{IDENTITY}"))
                .is_ok_and(|identity| Path::new(&identity) == dir)
        };
        match pid.filter(is_it) {
            Some(pid) => Self {
                remote: None,
                cluster: None,
                node: Node::attach("controller", pid, dir.to_owned()),
            },
            None => panic!("no controller runs in {}: start one with `lab up`", dir.display()),
        }
    }

    /// The file that the server and every agent read first.
    pub fn common_config(&self) -> PathBuf {
        self.dir().join("neutron.conf")
    }

    /// Runs SQL on Neutron's database. Each row is a line, with tabs between its columns.
    #[track_caller]
    pub fn sql(&self, statements: &str) -> String {
        match &self.remote {
            Some(remote) => remote.ask(&Request::Sql(statements.to_owned())),
            None => self.sh(&format!("{SQL_CLIENT} -N neutron -e {}", quote(statements))),
        }
    }

    pub(super) fn try_sql(&self, statements: &str) -> bool {
        self.succeeds(&format!("{SQL_CLIENT} neutron -e {}", quote(statements)))
    }

    /// Runs `rabbitmqctl`, which costs about a second of CPU.
    #[track_caller]
    pub fn rabbitmqctl(&self, arguments: &str) -> String {
        match (&self.remote, &self.cluster) {
            (Some(remote), _) => remote.ask(&Request::Rabbitmqctl(arguments.to_owned())),
            (_, Some(cluster)) => cluster.rabbitmqctl(arguments),
            _ => self.sh(&format!("{} --quiet {arguments}", self.rabbitmq("rabbitmqctl"))),
        }
    }

    /// Waits until the broker accepts connections.
    pub fn wait_broker(&self) {
        within(START_UP, "RabbitMQ to listen", || {
            assert!(self.is_running(Self::BROKER), "RabbitMQ ended: {}", self.log(Self::BROKER));
            self.netns().enter(|| TcpStream::connect(Self::BROKER_ADDRESS).is_ok())
        });
    }

    /// Waits until the database answers.
    pub fn wait_database(&self) {
        eventually("MariaDB to answer", || self.succeeds(&format!("{SQL_CLIENT} -e 'select 1'")));
    }

    /// Waits until the API answers and the RPC server consumes.
    pub fn wait_server(&self) {
        let alive = |name| assert!(self.is_running(name), "{name} ended: {}", self.log(name));
        within(START_UP, "Neutron's API to answer", || {
            alive(Self::API);
            api::send(self.netns(), "GET", "agents", None).is_ok()
        });
        within(START_UP, "Neutron's RPC server to consume", || {
            alive(Self::RPC);
            let queues = self.rabbitmqctl("list_consumers queue_name");
            ["q-plugin", "q-reports-plugin"].iter().all(|name| queues.lines().any(|q| q == *name))
        });
    }

    fn rabbitmq(&self, program: &str) -> String {
        format!(
            "env HOME={dir} RABBITMQ_CONF_ENV_FILE=/nonexistent RABBITMQ_LOGS=- \
             RABBITMQ_CONFIG_FILE={dir}/rabbitmq.conf RABBITMQ_LOG_BASE={dir} \
             RABBITMQ_ADVANCED_CONFIG_FILE={dir}/advanced.config \
             RABBITMQ_ENABLED_PLUGINS_FILE={dir}/plugins RABBITMQ_MNESIA_BASE=/run/rabbitmq \
             ERL_FLAGS='+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none' \
             /usr/lib/rabbitmq/bin/{program}",
            dir = self.dir().display()
        )
    }

    fn start_broker(&self) {
        let all = ".*";
        let definitions = json!({
            "vhosts": [{"name": "/"}],
            "users": [{"name": "guest", "password": "guest", "tags": "administrator"}],
            "permissions": [
                {"user": "guest", "vhost": "/", "configure": all, "write": all, "read": all},
            ],
            // The queues of a finished test would otherwise collect every later test's fanouts.
            "policies": [{
                "name": "tidy", "vhost": "/", "apply-to": "queues", "priority": 0,
                "pattern": r"_fanout_|^reply_|\.host[0-9]+$", "definition": {"expires": 90_000},
            }],
        });
        let definitions = self.write("definitions.json", definitions.to_string());
        let options = format!(
            "loopback_users = none\nlog.console.level = warning\nload_definitions = {}\n",
            definitions.display()
        );
        self.write("rabbitmq.conf", options);
        self.node.start(Self::BROKER, &self.rabbitmq("rabbitmq-server"));
    }

    /// Starts MariaDB on a copy of the migrated database, which is made on first use.
    fn start_database(&self, config_flags: &str) {
        let migrated = quote(&cache().join("database").to_string_lossy());
        let options = "--no-defaults --user=root --datadir=/run/mysql --innodb-log-file-size=16M";
        let cached = self.succeeds(&format!("test -d {migrated}"));
        self.sh(&match cached {
            true => format!("cp -a {migrated} /run/mysql"),
            false => format!("mariadb-install-db {options}"),
        });
        self.node.start(
            Self::DATABASE,
            &format!(
                "mariadbd {options} --socket=/run/mysql.sock --skip-networking \
                 --skip-grant-tables --innodb-flush-log-at-trx-commit=0"
            ),
        );
        self.wait_database();
        if !cached {
            eprintln!("Creating Neutron's database, which later runs will reuse");
            self.sh(&format!(
                "{SQL_CLIENT} -e 'create database neutron character set utf8'
                 {}/bin/neutron-db-manage {config_flags} upgrade heads",
                venv().display()
            ));
            assert!(self.stop(Self::DATABASE, Signal::SIGTERM).success());
            // Of two controllers that get here at once, the first to rename wins.
            self.sh(&format!(
                "copy=$(mktemp -d {migrated}.XXXXXX)
                 cp -a /run/mysql/. \"$copy\"
                 mv -T \"$copy\" {migrated} || rm -r \"$copy\""
            ));
            self.start_again(Self::DATABASE);
            self.wait_database();
        }
    }

    fn server_options(&self) -> Ini {
        // Tests make the calls of Nova, without its service role.
        let policy = [
            "create_port_binding",
            "delete_port_binding",
            "activate",
            "update_port:binding:profile",
        ]
        .map(|rule| format!("\"{rule}\": \"@\"\n"));
        let vlans: Vec<_> = slot::all_physnets().map(|name| format!("{name}:100:129")).collect();
        let hints = if is_eventlet_server() { "" } else { ",port_hints,port_hint_ovs_tx_steering" };
        Ini::new()
            .set("DEFAULT", "core_plugin", "ml2")
            .set("DEFAULT", "service_plugins", "router,qos,trunk,segments,local_ip,log")
            .set("DEFAULT", "auth_strategy", "noauth")
            .set("DEFAULT", "api_paste_config", venv().join("etc/neutron/api-paste.ini").display())
            .set("DEFAULT", "state_path", self.dir().display())
            .set("DEFAULT", "rpc_workers", 1)
            .set("DEFAULT", "rpc_state_report_workers", 0)
            .set("DEFAULT", "notify_nova_on_port_status_changes", false)
            .set("DEFAULT", "notify_nova_on_port_data_changes", false)
            // One test's networks must not land on another's agents.
            .set("DEFAULT", "network_auto_schedule", false)
            .set("DEFAULT", "router_auto_schedule", false)
            .set("DEFAULT", "allow_automatic_dhcp_failover", false)
            .set(
                "database",
                "connection",
                "mysql+pymysql://root@/neutron?unix_socket=/run/mysql.sock",
            )
            .set("oslo_policy", "policy_file", self.write("policy.yaml", policy.concat()).display())
            .set("quotas", "quota_driver", "neutron.db.quota.driver_null.DbQuotaDriverNull")
            .set("ml2", "type_drivers", "local,flat,vlan,vxlan,gre,geneve")
            .set("ml2", "tenant_network_types", "vxlan")
            .set("ml2", "mechanism_drivers", "openvswitch,l2population")
            .set("ml2", "extension_drivers", format!("port_security,qos,dns{hints}"))
            .set("ml2_type_flat", "flat_networks", "*")
            .set("ml2_type_vlan", "network_vlan_ranges", vlans.join(","))
            .set("ml2_type_vxlan", "vni_ranges", "1:1000")
            .set("ml2_type_gre", "tunnel_id_ranges", "1:300")
            .set("ml2_type_geneve", "vni_ranges", "1:300")
            .set("ml2_type_geneve", "max_header_size", 38)
    }
}

const SQL_CLIENT: &str = "mariadb --no-defaults --socket=/run/mysql.sock";

/// A node with the management bridge and the controller's address.
fn managed_node() -> Node {
    let node = Node::new("controller");
    node.sh(&format!(
        "ip link add management address 02:00:00:00:ff:01 type bridge
         ip address add {}/16 dev management
         ip link set management up",
        Controller::IP
    ));
    node
}

/// Whether this is a Neutron like 21, which has no port hints and serves its own API. Under uwsgi,
/// that version holds back its pushes until the next request.
fn is_eventlet_server() -> bool {
    venv().join("bin/neutron-server").exists()
}

fn common_options() -> Ini {
    Ini::new()
        .set("DEFAULT", "transport_url", super::transport_url(Controller::BROKER_ADDRESS))
        .set("DEFAULT", "dns_domain", "cloud.test.")
        .set("oslo_concurrency", "lock_path", "/run/lock")
}

impl Deref for Controller {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
