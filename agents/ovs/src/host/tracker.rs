//! Which decisions must be made again.
//!
//! Every decision runs as a [`Task`], and the tracker records what the task reads meanwhile. When
//! one of those values changes, the task is stale. No code names the tasks that a change concerns.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Instant;

use agent_pipeline::Subject;
use net_support::Gather;
use neutron_types::PortId;

/// A kind of decision, in the order in which a round makes them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    /// Gives a port its local VLAN and its filter, or leaves it dead.
    Place,
    /// Writes the flows that carry segments between the bridges.
    Switch,
    /// Opens or shuts a placed port, by its tag and its iptables rules.
    Advance,
    /// Plans the feature at this place in the list.
    Feature(usize),
    /// Chooses the tunnel ports. It runs in every round.
    Tunnels,
    /// Tells the server whether a port works.
    Report,
    /// Edits a VIF's columns in the switch's database.
    Tag,
    /// Makes the features' edits to the database. It runs in every round.
    Edit,
    /// Copies what the server has said, for the state file. It runs between rounds.
    Save,
}

/// One decision about the host, a segment or a port.
pub(crate) type Task = (Step, Subject);

/// The hash of a source and an item in it. A collision only repeats a decision needlessly.
type Key = u32;

/// A place in `Record::tasks`. A port's tasks make dozens of reads, and a task is large.
type Slot = u32;

/// Clones share one record.
#[derive(Debug, Clone)]
pub(crate) struct Tracker(Rc<RefCell<Record>>);

#[derive(Debug)]
struct Record {
    now: Instant,
    steps: Vec<Step>,
    sources: u32,
    /// Each task that has run, and what it read.
    tasks: Vec<(Task, Vec<Key>)>,
    slots: BTreeMap<Task, Slot>,
    free_slots: Vec<Slot>,
    running: Option<Slot>,
    readers: BTreeSet<(Key, Slot)>,
    timers: BTreeMap<Task, Instant>,
    stale: BTreeSet<Task>,
    /// Tasks for the next round, which are no reason to start one.
    deferred: BTreeSet<Task>,
}

impl Record {
    fn start(&mut self, task: Task) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.tasks.push((task, Vec::new()));
            self.tasks.len() as Slot - 1
        });
        self.tasks[slot as usize].0 = task;
        self.slots.insert(task, slot);
        self.running = Some(slot);
    }
}

impl Tracker {
    pub(crate) fn new(now: Instant) -> Self {
        Self(Rc::new(RefCell::new(Record {
            now,
            steps: vec![Step::Place, Step::Switch, Step::Advance, Step::Report, Step::Tag],
            sources: 0,
            tasks: Vec::new(),
            slots: BTreeMap::new(),
            free_slots: Vec::new(),
            running: None,
            readers: BTreeSet::new(),
            timers: BTreeMap::new(),
            stale: BTreeSet::new(),
            deferred: BTreeSet::new(),
        })))
    }

    /// Adds a step to those that [`schedule_all`](Self::schedule_all) covers.
    pub(crate) fn add_step(&self, step: Step) {
        self.0.borrow_mut().steps.push(step);
    }

    /// A new family of values for tasks to read.
    pub(crate) fn source(&self, name: &'static str) -> Source {
        let mut record = self.0.borrow_mut();
        record.sources += 1;
        Source { name, number: record.sources, tracker: self.clone() }
    }

    /// Makes a decision, which from now on depends on just what `decide` reads.
    pub(crate) fn run<T>(&self, task: Task, decide: impl FnOnce() -> T) -> T {
        self.forget(task);
        self.0.borrow_mut().start(task);
        let decision = decide();
        self.0.borrow_mut().running = None;
        decision
    }

    /// Drops a task whose subject has gone.
    pub(crate) fn forget(&self, task: Task) {
        let mut record = self.0.borrow_mut();
        record.timers.remove(&task);
        let Some(slot) = record.slots.remove(&task) else { return };
        for key in std::mem::take(&mut record.tasks[slot as usize].1) {
            record.readers.remove(&(key, slot));
        }
        record.free_slots.push(slot);
    }

    /// Makes every decision about a subject due, because the subject has come or gone.
    pub(crate) fn schedule_all(&self, subject: Subject) {
        let Record { steps, stale, .. } = &mut *self.0.borrow_mut();
        stale.extend(steps.iter().map(|&step| (step, subject)));
    }

    /// Calls for another round, because a task has done only a part of its work.
    pub(crate) fn schedule(&self, task: Task) {
        self.0.borrow_mut().stale.insert(task);
    }

    /// Repeats a task in the next round, whenever that comes.
    pub(crate) fn defer(&self, task: Task) {
        self.0.borrow_mut().deferred.insert(task);
    }

    /// Defers every stale task.
    pub(crate) fn defer_all(&self) {
        let Record { stale, deferred, .. } = &mut *self.0.borrow_mut();
        deferred.append(stale);
    }

    pub(crate) fn has_stale(&self) -> bool {
        !self.0.borrow().stale.is_empty()
    }

    /// The subjects that a step must decide on now.
    pub(crate) fn take(&self, step: Step) -> BTreeSet<Subject> {
        let Record { stale, deferred, .. } = &mut *self.0.borrow_mut();
        let is_due = |task: &Task| task.0 == step;
        let due = stale.extract_if(.., is_due).chain(deferred.extract_if(.., is_due));
        due.map(|(_, subject)| subject).gather()
    }

    /// The same, for a step that decides only on ports.
    pub(crate) fn take_ports(&self, step: Step) -> impl Iterator<Item = PortId> + use<> {
        self.take(step).into_iter().filter_map(|subject| match subject {
            Subject::Port(id) => Some(id),
            _ => None,
        })
    }

    pub(crate) fn now(&self) -> Instant {
        self.0.borrow().now
    }

    /// Moves the clock on, which makes the tasks stale that waited for an earlier time.
    pub(crate) fn set_time(&self, time: Instant) {
        let Record { now, timers, stale, .. } = &mut *self.0.borrow_mut();
        *now = time;
        stale.extend(timers.extract_if(.., |_, due| *due <= time).map(|(task, _)| task));
    }

    /// Whether a time has come. If it has not, the running task is repeated when it does.
    pub(crate) fn has_passed(&self, time: Instant) -> bool {
        let mut record = self.0.borrow_mut();
        if let Some(slot) = record.running.filter(|_| time > record.now) {
            let (task, _) = record.tasks[slot as usize];
            let due = record.timers.entry(task).or_insert(time);
            *due = time.min(*due);
        }
        time <= record.now
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.0.borrow().timers.values().min().copied()
    }
}

/// A family of values, such as Neutron's networks. Its owner reports each read and each change.
#[derive(Debug)]
pub(crate) struct Source {
    name: &'static str,
    number: u32,
    tracker: Tracker,
}

impl Source {
    pub(crate) fn read(&self, item: impl Hash) {
        self.note(Some(item));
    }

    /// Makes the running task depend on every item, present or future.
    pub(crate) fn read_all(&self) {
        self.note(None::<()>);
    }

    pub(crate) fn changed(&self, item: impl Hash) {
        tracing::trace!("a change to {}", self.name);
        #[cfg(test)]
        if crate::simulation::is_sabotaged(self.name) {
            return;
        }
        let Record { tasks, readers, stale, running, .. } = &mut *self.tracker.0.borrow_mut();
        for key in [self.key(Some(item)), self.key(None::<()>)] {
            let found = readers.range((key, 0)..=(key, Slot::MAX)).map(|&(_, slot)| slot);
            // A task knows what it has itself just written.
            let others = found.filter(|&slot| Some(slot) != *running);
            stale.extend(others.map(|slot| tasks[slot as usize].0));
        }
    }

    fn note(&self, item: Option<impl Hash>) {
        let mut record = self.tracker.0.borrow_mut();
        let Some(slot) = record.running else { return };
        let key = self.key(item);
        if record.readers.insert((key, slot)) {
            record.tasks[slot as usize].1.push(key);
        }
    }

    fn key(&self, item: Option<impl Hash>) -> Key {
        let mut hasher = DefaultHasher::new();
        (self.number, item).hash(&mut hasher);
        hasher.finish() as Key
    }
}
