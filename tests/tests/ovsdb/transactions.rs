//! The transaction layer.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use ovs_lib::ovsdb::{Batch, Condition, Datum, Error, Mutation, Row, Transaction};

use crate::with_switch;

fn queue(dscp: u16) -> Row {
    Row::new().with("dscp", dscp)
}

#[test]
fn each_operation_does_what_it_says() {
    with_switch(async |switch, client| {
        let mut transaction = Transaction::new();
        let [one, two, three] = [1, 2, 3].map(|dscp| transaction.insert("Queue", queue(dscp)));
        let ids = || Datum::map([("a", "quote \" brace } é")]);
        transaction.require("Queue", [Condition::row(one)]);
        let marked = transaction.mutate(
            "Queue",
            [Condition::differs("dscp", 2)],
            [Mutation::add("dscp", 10), Mutation::insert("external_ids", ids())],
        );
        transaction.update("Queue", [Condition::equals("dscp", 13)], queue(33));
        let deleted = transaction.delete("Queue", [Condition::excludes("external_ids", ids())]);
        let columns = ["dscp", "external_ids"];
        let found = transaction.select("Queue", [Condition::row(three)], &columns);
        transaction.comment("a note for the log");

        let results = client.transact(transaction).await.unwrap();
        assert_eq!((results.count(marked), results.count(deleted)), (2, 1));
        assert_eq!(results.rows(found), [queue(33).with("external_ids", ids())]);
        assert_eq!(switch.vsctl(&format!("get Queue {one} dscp")), "11");
        assert!(client.replica().queue(two.into()).is_none());
        let log = switch.sh(&format!("ovsdb-tool show-log {}/conf.db", switch.dir().display()));
        assert!(log.contains("a note for the log"), "{log}");
    });
}

#[test]
fn concurrent_transactions_each_get_their_own_answer_and_see_their_own_write() {
    with_switch(async |_, client| {
        let tickets = join_all((0..300).map(async |_| {
            let mut batch = Batch::new();
            let row = batch.insert(queue(1));
            batch.bump_next_cfg();
            let ticket = client.commit(batch).await.unwrap().ticket.unwrap();
            assert!(client.replica().queue(row).is_some());
            ticket
        }));
        assert_eq!(BTreeSet::from_iter(tickets.await).len(), 300);
    });
}

#[test]
fn a_held_transaction_does_not_hold_up_a_later_one() {
    with_switch(async |_, client| {
        let mut held = Transaction::new();
        held.wait_until("Queue", [Condition::equals("dscp", 7)]);
        let found = held.select("Queue", [], &["dscp"]);
        let mut later = Transaction::new();
        later.insert("Queue", queue(7));

        let (held, later) = tokio::join!(biased; client.transact(held), client.transact(later));
        later.unwrap();
        assert_eq!(held.unwrap().rows(found), [queue(7)]);
    });
}

#[test]
fn a_bad_transaction_names_its_fault_and_changes_nothing() {
    with_switch(async |_, client| {
        let faults: [(fn(&mut Transaction), _); 5] = [
            (|t| _ = t.insert("Queue", queue(64)), "refused insert on Queue: constraint violation"),
            (|t| _ = t.select("Nonesuch", [], &[]), "No table named Nonesuch"),
            (|t| t.require("Bridge", []), "refused wait on Bridge"),
            (
                |t| _ = t.insert("Open_vSwitch", Row::new()),
                "refused the transaction: constraint violation",
            ),
            (|t| t.comment("a\0b"), "a comment: text holds a NUL"),
        ];
        for (spoil, fault) in faults {
            let mut transaction = Transaction::new();
            transaction.insert("Queue", queue(1));
            spoil(&mut transaction);
            let error = client.transact(transaction).await.unwrap_err();
            assert!(matches!(error, Error::Refused { .. } | Error::Invalid(_)), "{error}");
            assert!(error.to_string().contains(fault), "{error}");
        }
        let replica = client.refresh().await.unwrap();
        assert_eq!((replica.queues().count(), replica.generation()), (0, 1));
    });
}
