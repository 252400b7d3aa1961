//! The way between the agent and the simulated [`Cloud`], on which messages can be late or lost.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use agent_rpc::notify::Notification;
use ovs_lib::ovsdb::Replica;

use super::cloud::Cloud;
use crate::host::{Answer, Host, Request};
use crate::server::{News, Server};

/// What is on its way, apart from the cloud's pushes.
#[derive(Default)]
pub(super) struct Transit {
    /// Whether everything arrives at once.
    is_prompt: bool,
    /// Whether the server has no room for a resync, and whether the agent waits for some.
    is_busy: bool,
    owes_turn: bool,
    /// Whether the subscription is down, and waits for its turn at the broker.
    is_held: bool,
    pub(super) requests: Vec<Request>,
    pub(super) answers: Vec<Answer>,
    /// These arrive in order.
    pub(super) announcements: Vec<Notification>,
    pub(super) dumps: Vec<Notification>,
    /// What has arrived, for the agent to read.
    pub(super) inbox: VecDeque<News>,
}

impl Cloud {
    pub(super) fn set_prompt(&mut self, is_prompt: bool) {
        self.transit.is_prompt = is_prompt;
        self.deliver_if_prompt();
    }

    pub(super) fn set_busy(&mut self, is_busy: bool) {
        self.transit.is_busy = is_busy;
        self.give_turn();
    }

    /// Has the broker come back too busy for any subscription but an urgent one.
    pub(super) fn hold_subscription(&mut self) {
        self.transit.is_held = true;
        self.transit.inbox.push_back(News::Interrupted("simulated".into()));
    }

    fn give_turn(&mut self) {
        if !self.transit.is_busy && std::mem::take(&mut self.transit.owes_turn) {
            self.transit.inbox.push_back(News::Turn);
        }
    }

    pub(super) fn deliver_pushes(&mut self) {
        let pushes = std::mem::take(&mut self.pushes);
        let is_heard = !pushes.is_empty() && !self.transit.is_held;
        let news = is_heard.then_some(News::Notification(Notification::Pushes(pushes)));
        self.transit.inbox.extend(news);
    }

    /// Loses every notification that is on its way, as an interrupted subscription does.
    pub(super) fn lose_notifications(&mut self) {
        self.pushes.clear();
        self.transit.announcements.clear();
        self.transit.dumps.clear();
        self.transit.inbox.extend([News::Interrupted("simulated".into()), News::Subscribed]);
    }

    /// Lets the agent subscribe. What was sent before is lost.
    pub(super) fn come_back(&mut self) {
        self.is_away = false;
        self.pushes.clear();
        let inbox = [News::Subscribed, News::Heartbeat { is_revival: false }].into();
        self.transit = Transit { inbox, ..Transit::default() };
    }

    fn deliver_if_prompt(&mut self) {
        if !self.transit.is_prompt {
            return;
        }
        for request in std::mem::take(&mut self.transit.requests) {
            self.serve(request, false);
        }
        self.deliver_pushes();
        let Transit { announcements, dumps, answers, inbox, .. } = &mut self.transit;
        inbox.extend(announcements.drain(..).chain(dumps.drain(..)).map(News::Notification));
        inbox.extend(answers.drain(..).map(News::Answer));
    }
}

pub(super) struct SimulatedServer(Rc<RefCell<Cloud>>);

impl SimulatedServer {
    /// A new process hears nothing that was meant for the last.
    pub(super) fn connect(cloud: &Rc<RefCell<Cloud>>) -> Self {
        let mut shared = cloud.borrow_mut();
        shared.reports.clear();
        shared.transit = Transit::default();
        if !shared.is_away {
            shared.come_back();
        }
        Self(cloud.clone())
    }
}

impl Server for SimulatedServer {
    /// Nothing arrives while the loop waits, so there is no waker to keep.
    async fn next(&mut self) -> Option<News> {
        let news = self.0.borrow_mut().transit.inbox.pop_front();
        match news {
            Some(news) => Some(news),
            None => std::future::pending().await,
        }
    }

    fn drain(&mut self) -> Vec<News> {
        self.0.borrow_mut().transit.inbox.drain(..).collect()
    }

    fn start(&mut self, request: Request) {
        let mut cloud = self.0.borrow_mut();
        cloud.transit.requests.push(request);
        cloud.deliver_if_prompt();
    }

    fn ask_for_turn(&mut self) {
        let mut cloud = self.0.borrow_mut();
        cloud.transit.owes_turn = true;
        cloud.give_turn();
    }

    fn is_registered(&self) -> bool {
        true
    }

    fn renew_subscription(&mut self) {}

    fn set_urgent(&self, is_urgent: bool) {
        let transit = &mut self.0.borrow_mut().transit;
        if is_urgent && std::mem::take(&mut transit.is_held) {
            transit.inbox.push_back(News::Subscribed);
        }
    }

    fn is_connected(&self) -> bool {
        !self.0.borrow().is_away
    }

    fn report_state(&mut self, _: bool, _: &Replica, _: &Host) {}

    fn set_obstacle(&self, _: Option<String>) {}
}
