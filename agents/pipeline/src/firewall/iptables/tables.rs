//! The agent's rules in one family's tables, and the `iptables-restore` input that changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use strum::VariantArray;

use super::compile::{ACCEPT, Hook, Wanted, judges_established};
use super::names::{self, Device, SHARED, STAND_IN, Table};

#[derive(Debug, Default)]
pub(super) struct Tables {
    /// The shared chains that exist.
    pub(super) shared: BTreeSet<(Table, &'static str)>,
    /// What each device has. `None` has all else that is the agent's.
    pub(super) units: BTreeMap<Option<Device>, Unit>,
    /// The sets that other programs' rules use.
    pub(super) borrowed_sets: BTreeSet<String>,
    /// Whether another program's rule leads into a shared chain, which then cannot be deleted.
    pub(super) lends_chains: bool,
}

#[derive(Debug, Default)]
pub(super) struct Unit {
    /// Each chain's [`digest`]. The text would be most of the agent's memory.
    pub(super) chains: BTreeMap<String, u64>,
    pub(super) hooks: Vec<Installed>,
    pub(super) sets: BTreeSet<String>,
    pub(super) judges_established: bool,
}

#[derive(Debug)]
pub(super) struct Installed {
    pub(super) hook: Hook,
    /// The kernel's spelling, if it differs: deleting the rule takes that.
    saved: Option<Box<str>>,
}

impl Installed {
    pub(super) fn found(hook: Hook, saved: &str) -> Self {
        Self { saved: (hook.rule != saved).then(|| saved.into()), hook }
    }
}

pub(super) fn digest(rules: &[String]) -> u64 {
    let mut hasher = DefaultHasher::new();
    rules.hash(&mut hasher);
    hasher.finish()
}

/// Changes to one family's tables. Each table's are one atomic commit.
#[derive(Debug, Default)]
pub(super) struct Script {
    created: Vec<(Table, &'static str)>,
    written: Vec<Chain>,
    edits: Vec<(Table, String)>,
    deleted: Vec<String>,
    /// The shared chains that `edits` leave empty, and that go too.
    emptied: Vec<(Table, &'static str)>,
}

#[derive(Debug, Clone)]
struct Chain {
    name: String,
    rules: Vec<String>,
    /// Whether packets may be passing through an older version.
    existed: bool,
}

impl Tables {
    pub(super) fn create_shared(&mut self, script: &mut Script) {
        script.created.extend(SHARED.into_iter().filter(|&chain| self.shared.insert(chain)));
    }

    /// Removes what all ports share. Their own rules must have gone.
    pub(super) fn remove_shared(&mut self, script: &mut Script) {
        if !self.lends_chains {
            self.change(None, Wanted::default(), script);
            script.emptied.extend(std::mem::take(&mut self.shared));
        }
    }

    /// Makes one unit as `wanted`. Returns whether a chain that it had is rewritten.
    pub(super) fn change(
        &mut self,
        device: Option<Device>,
        wanted: Wanted,
        script: &mut Script,
    ) -> bool {
        let mut old = self.units.remove(&device).unwrap_or_default();
        let mut new = Unit::default();
        let mut rewritten = false;
        for (name, rules) in wanted.chains {
            new.sets.extend(rules.iter().filter_map(|rule| names::set_in(rule)).map(String::from));
            new.judges_established |= judges_established(&rules);
            let (before, after) = (old.chains.remove(&name), digest(&rules));
            new.chains.insert(name.clone(), after);
            if before != Some(after) {
                rewritten |= before.is_some();
                script.written.push(Chain { name, rules, existed: before.is_some() });
            }
        }
        script.deleted.extend(old.chains.into_keys());

        let mut missing = wanted.hooks;
        for installed in old.hooks {
            if let Some(index) = missing.iter().position(|hook| *hook == installed.hook) {
                missing.remove(index);
                new.hooks.push(installed);
            } else {
                let Hook { table, chain, rule } = installed.hook;
                let rule = installed.saved.as_deref().unwrap_or(&rule);
                script.edits.push((table, format!("-D {chain} {rule}")));
            }
        }
        for hook in missing {
            let place = if hook.rule == ACCEPT { "-A" } else { "-I" };
            script.edits.push((hook.table, format!("{place} {} {}", hook.chain, hook.rule)));
            new.hooks.push(Installed { hook, saved: None });
        }
        if !new.hooks.is_empty() {
            self.units.insert(device, new);
        }
        rewritten
    }

    pub(super) fn sets_in_use(&self) -> impl Iterator<Item = &str> {
        let own = self.units.values().flat_map(|unit| &unit.sets);
        own.chain(&self.borrowed_sets).map(String::as_str)
    }
}

impl Script {
    /// Points the rewritten chains at stand-ins for the sets that are `edited`. Returns those
    /// sets, and the script that points the chains back.
    pub(super) fn use_stand_ins(
        &mut self,
        edited: impl Fn(&str) -> bool,
    ) -> (BTreeSet<String>, Self) {
        let (mut sets, mut back) = (BTreeSet::new(), Self::default());
        let affected = |rule: &str| names::set_in(rule).filter(|set| edited(set)).map(String::from);
        for chain in self.written.iter_mut().filter(|chain| chain.existed) {
            if chain.rules.iter().any(|rule| affected(rule).is_some()) {
                back.written.push(chain.clone());
            }
            for rule in &mut chain.rules {
                if let Some(set) = affected(rule) {
                    *rule = rule.replace(&set, &format!("{set}{STAND_IN}"));
                    sets.insert(set);
                }
            }
        }
        (sets, back)
    }

    /// The input for `iptables-restore --noflush`, where declaring a chain creates or empties it.
    pub(super) fn text(&self) -> String {
        let mut text = String::new();
        for &table in Table::VARIANTS {
            let written = || self.written.iter().filter(|it| names::table_of(&it.name) == table);
            let deleted = || self.deleted.iter().filter(|name| names::table_of(name) == table);
            let [created, emptied] = [&self.created, &self.emptied]
                .map(|chains| chains.iter().filter(|(of, _)| *of == table).map(|(_, name)| *name));
            let own = written().map(|chain| &chain.name).chain(deleted()).map(String::as_str);
            let mut lines: Vec<_> =
                created.chain(own).map(|name| format!(":{name} - [0:0]")).collect();
            for Chain { name, rules, .. } in written() {
                lines.extend(rules.iter().map(|rule| format!("-A {name} {rule}")));
            }
            lines.extend(
                self.edits.iter().filter(|(of, _)| *of == table).map(|(_, edit)| edit.clone()),
            );
            let gone = deleted().map(String::as_str).chain(emptied);
            lines.extend(gone.map(|name| format!("-X {name}")));
            if !lines.is_empty() {
                text += &format!("*{table}\n{}\nCOMMIT\n", lines.join("\n"));
            }
        }
        text
    }
}
