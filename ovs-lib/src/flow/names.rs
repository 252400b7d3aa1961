//! The names of a bridge's ports and tables, which flow text may use in place of numbers.

use std::collections::BTreeMap;
use std::fmt::Display;

use derive_where::derive_where;

use super::text::{self, Named, Resolver};
use super::{Flow, Group, OfPort, ParseFlowError, TableId};

/// The names of a bridge's ports and tables. `Connection::names` reads them from a switch.
///
/// As in `ovs-ofctl`, a name that two ports or two tables share stands for neither.
///
/// ```
/// use ovs_lib::flow::{Names, OfPort};
///
/// let mut names = Names::new();
/// names.add_port("patch-tun", OfPort::new(2));
/// let flow = names.parse_flow(r#"priority=1 actions=output:"patch-tun""#)?;
/// assert_eq!(flow.to_string(), "table=0,priority=1 actions=output:2");
/// assert!(names.display_flow(&flow).to_string().ends_with(r#"output:"patch-tun""#));
/// # Ok::<(), ovs_lib::flow::ParseFlowError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    ports: Directory<OfPort>,
    tables: Directory<TableId>,
}

impl Names {
    /// No names.
    pub const fn new() -> Self {
        Self { ports: Directory::new(), tables: Directory::new() }
    }

    /// Names a port. An empty name, or one with a control character, is ignored.
    pub fn add_port(&mut self, name: &str, port: OfPort) {
        self.ports.add(name, port);
    }

    /// Names a table. An empty name, or one with a control character, is ignored.
    pub fn add_table(&mut self, name: &str, table: TableId) {
        self.tables.add(name, table);
    }

    /// The port with this name.
    pub fn port(&self, name: &str) -> Option<OfPort> {
        self.ports.number(name)
    }

    /// The name of a port.
    pub fn port_name(&self, port: OfPort) -> Option<&str> {
        self.ports.name(port)
    }

    /// The table with this name.
    pub fn table(&self, name: &str) -> Option<TableId> {
        self.tables.number(name)
    }

    /// The name of a table.
    pub fn table_name(&self, table: TableId) -> Option<&str> {
        self.tables.name(table)
    }

    /// Reads a flow that may use these names.
    pub fn parse_flow(&self, text: &str) -> Result<Flow, ParseFlowError> {
        text::read_flow(text, &Resolver::new(self))
    }

    /// Reads a group that may use these names.
    pub fn parse_group(&self, text: &str) -> Result<Group, ParseFlowError> {
        text::read_group(text, &Resolver::new(self))
    }

    /// Prints a flow with these names.
    pub fn display_flow<'a>(&'a self, flow: &'a Flow) -> impl Display {
        Named(flow, self)
    }

    /// Prints a group with these names.
    pub fn display_group<'a>(&'a self, group: &'a Group) -> impl Display {
        Named(group, self)
    }
}

#[derive_where(Default)]
#[derive(Clone, Debug, PartialEq, Eq)]
struct Directory<N> {
    /// `None` marks a name that is shared.
    numbers: BTreeMap<String, Option<N>>,
    names: BTreeMap<N, String>,
}

impl<N> Directory<N> {
    const fn new() -> Self {
        Self { numbers: BTreeMap::new(), names: BTreeMap::new() }
    }
}

impl<N: Copy + Ord> Directory<N> {
    fn add(&mut self, name: &str, number: N) {
        if !name.is_empty() && !name.contains(char::is_control) {
            let known = self.numbers.entry(name.into()).or_insert(Some(number));
            known.take_if(|known| *known != number);
            self.names.insert(number, name.into());
        }
    }

    fn number(&self, name: &str) -> Option<N> {
        *self.numbers.get(name)?
    }

    fn name(&self, number: N) -> Option<&str> {
        self.names.get(&number).map(String::as_str).filter(|name| self.number(name).is_some())
    }
}
