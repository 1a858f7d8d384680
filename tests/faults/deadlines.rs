//! A call has one deadline, however many statements it sends.
//!
//! No duration is measured. One statement's reply is held back until the call's timeout has passed, and the next
//! statement is lost. A call that is past its deadline must give up, whereas one that gave that statement a timeout
//! of its own sends it again and succeeds.

use std::time::Duration;

use pgwake::{Broker, BulkAction, ErrorKind, Filter, NewGroup, Result, State};

use crate::support::db::{Db, fetch};
use crate::support::proxy::{Fault, Proxy};
use crate::support::{eventually, ms};

const TIMEOUT: Duration = ms(150);

/// Stalls in turn each statement of `call` that contains `text`. `prepare` makes the call's argument.
fn stall_each_statement<T>(text: &str, prepare: impl Fn(&Broker) -> T, call: impl Fn(&Broker, T) -> Result<()>) {
    let db = Db::new();
    for stalled in 0.. {
        let proxy = Proxy::start(db.server.port());
        let builder = db.builder_at(&proxy.url()).listen(false).max_connections(1);
        let broker = builder.timeout(TIMEOUT).connect().unwrap();
        broker.queue("q").unwrap().enqueue("x").unwrap();
        let argument = prepare(&broker);
        (0..stalled).for_each(|_| proxy.trap(text, Fault::SlowReply(Duration::ZERO)));
        proxy.trap(text, Fault::SlowReply(TIMEOUT));
        proxy.trap(text, Fault::LoseRequest);
        let result = call(&broker, argument);
        if !proxy.traps_sprung() {
            result.unwrap();
            return assert!(stalled > 0, "the call sent only one statement");
        }
        assert!(result.is_err(), "the statement after number {stalled} got a new timeout");
    }
}

fn check(call: impl Fn(&Broker) -> Result<()>) {
    stall_each_statement("", |_| (), |broker, ()| call(broker));
}

#[test]
fn opening_a_group_has_one_deadline() {
    check(|broker| broker.open_group().map(drop));
}

/// An enqueue is never sent again, so losing it would prove nothing. Here each of the two statements fits into the
/// timeout, and both together exceed it by far more than a busy machine makes the caller late.
#[test]
fn enqueueing_a_group_has_one_deadline() {
    let db = Db::new();
    let proxy = Proxy::start(db.server.port());
    let builder = db.builder_at(&proxy.url()).listen(false).max_connections(1);
    let broker = builder.timeout(ms(4000)).grace(ms(100)).connect().unwrap();
    let enqueue = || broker.enqueue_group(NewGroup::new().members([broker.queue("q")?.envelope("x")]));
    eventually("it succeeds undisturbed", || enqueue().is_ok());
    (0..2).for_each(|_| proxy.trap("", Fault::SlowReply(ms(3700))));
    assert!(matches!(enqueue().unwrap_err().kind(), ErrorKind::Timeout | ErrorKind::OutcomeUnknown));
}

#[test]
fn the_calls_on_a_group_have_one_deadline() {
    let open = |broker: &Broker| broker.open_group().unwrap();
    stall_each_statement("", open, |_, group| group.cancel().map(drop));
    stall_each_statement("", open, |_, group| group.retry_dead().map(drop));
    stall_each_statement("", open, |_, group| group.unfinished(10, None).map(drop));
}

#[test]
fn a_search_has_one_deadline() {
    check(|broker| broker.search(&Filter::new(), 10, None).map(drop));
    check(|broker| broker.queue("q")?.list(State::Ready, 10, None).map(drop));
    check(|broker| broker.longest_running(None, 10).map(drop));
    check(|broker| broker.failures(&Filter::new(), 10, None).map(drop));
}

#[test]
fn a_step_of_a_bulk_operation_has_one_deadline() {
    check(|broker| broker.bulk(BulkAction::Purge, &Filter::new()).step().map(drop));
}

#[test]
fn a_health_check_has_one_deadline() {
    check(|broker| broker.health().map(drop));
}

#[test]
fn many_acks_have_one_deadline() {
    let claim_two = |broker: &Broker| {
        let queue = broker.queue("q").unwrap();
        queue.enqueue("y").unwrap();
        let tasks = [fetch(&queue), fetch(&queue)];
        tasks.iter().for_each(|task| task.set_result("a result takes a statement of its own").unwrap());
        tasks
    };
    stall_each_statement(".settle_many(", claim_two, |broker, tasks| {
        broker.queue("q")?.ack_many(tasks).into_iter().collect()
    });
}
