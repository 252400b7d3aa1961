//! Recording what happens to a switch's flows.

use nix::sys::signal::Signal;

use crate::switch::Switch;

/// A table that no agent owns, for the flows that mark a point in a monitor's output.
const MARKER_TABLE: u8 = 249;

/// An OpenFlow monitor on each bridge. It sees even a flow that is replaced by its equal.
pub struct FlowWatch<'a> {
    switch: &'a Switch,
    bridges: Vec<String>,
}

impl<'a> FlowWatch<'a> {
    pub(crate) fn start(switch: &'a Switch) -> Self {
        let bridges: Vec<_> = switch.vsctl("list-br").lines().map(str::to_owned).collect();
        for bridge in &bridges {
            let monitor = format!("ovs-ofctl -O OpenFlow14 monitor {bridge} 'watch:!initial'");
            switch.start(&daemon(bridge), &monitor);
        }
        for bridge in &bridges {
            switch.wait_log(&daemon(bridge), "FLOW_MONITOR reply");
        }
        Self { switch, bridges }
    }

    /// Every change so far, but for those to learned flows.
    pub fn changes(&self) -> Vec<String> {
        let mut changes = Vec::new();
        for bridge in &self.bridges {
            let cookie = format!("cookie={:#x}", fastrand::u64(1..));
            self.switch.ofctl(&format!("add-flow {bridge} table={MARKER_TABLE},{cookie},actions="));
            self.switch.ofctl(&format!("del-flows {bridge} table={MARKER_TABLE}"));
            self.switch.wait_log(&daemon(bridge), &cookie);
            let log = self.switch.log(&daemon(bridge));
            let events = log.lines().filter(|line| line.contains("event=") && !is_learned(line));
            let real = events.filter(|line| !line.contains(&format!("table={MARKER_TABLE}")));
            changes.extend(real.map(|line| format!("{bridge}{line}")));
        }
        changes
    }
}

impl Drop for FlowWatch<'_> {
    fn drop(&mut self) {
        for bridge in &self.bridges {
            self.switch.signal(&daemon(bridge), Signal::SIGKILL);
            self.switch.wait_exit(&daemon(bridge));
        }
    }
}

fn daemon(bridge: &str) -> String {
    format!("monitor-{bridge}")
}

/// Whether `ovs-ofctl`'s text shows a flow that the switch learned: only those expire.
pub fn is_learned(flow: &str) -> bool {
    flow.split("actions=").next().is_some_and(|head| head.contains("hard_timeout="))
}
