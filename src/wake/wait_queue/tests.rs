use std::time::Duration;

use super::*;
use crate::backoff::Backoff;

const SAFETY: Duration = Duration::from_secs(30);
const NOTHING: PollHint = PollHint::Idle;

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

/// A wait queue in virtual time.
struct Bench {
    wait_queue: WaitQueue,
    now: Instant,
}

impl Bench {
    /// Waiters 1 to `sleepers`, asleep after one empty poll.
    fn new(listening: bool, sleepers: u64) -> Self {
        let now = Instant::now();
        let mut bench = Self { wait_queue: WaitQueue::new(PollSchedule::new(Backoff::default(), SAFETY, now)), now };
        bench.wait_queue.set_listening(listening);
        let first = bench.wait_queue.join(WaitMode::Join);
        bench.poll(first, false, NOTHING);
        for _ in 1..sleepers {
            let id = bench.wait_queue.join(WaitMode::Join);
            assert_eq!(bench.next(id), Step::Sleep(None));
        }
        bench.signalled();
        bench
    }

    fn next(&mut self, id: Id) -> Step {
        self.wait_queue.next(id, WaitMode::Join, false, self.now, 0.0)
    }

    fn expire(&mut self, id: Id, entry: WaitMode) -> Step {
        self.wait_queue.next(id, entry, true, self.now, 0.0)
    }

    fn poll(&mut self, id: Id, found: bool, hint: PollHint) {
        assert_eq!(self.next(id), Step::Poll);
        self.wait_queue.polled(id, found, hint, self.now, 0.0);
    }

    /// Lets `id` sleep out the timer that it holds, and returns how long that was.
    fn sleep(&mut self, id: Id) -> Duration {
        let Step::Sleep(Some(until)) = self.next(id) else { panic!("{id} does not hold the timer") };
        until - std::mem::replace(&mut self.now, until)
    }

    fn signalled(&mut self) -> Vec<Id> {
        self.wait_queue.wakes().collect()
    }
}

#[test]
fn polling_backs_off_and_work_resets_it() {
    let mut bench = Bench::new(false, 1);
    for expected in [200, 400, 800, 1600, 2000] {
        assert_eq!(bench.sleep(1), ms(expected));
        bench.poll(1, false, NOTHING);
    }
    assert_eq!(bench.sleep(1), ms(2000));
    bench.poll(1, true, NOTHING);
    let next = bench.wait_queue.join(WaitMode::Resume);
    bench.poll(next, false, NOTHING);
    assert_eq!(bench.sleep(next), ms(200));
}

#[test]
fn the_backoff_carries_over_to_the_next_call_and_only_the_timer_grows_it() {
    let mut bench = Bench::new(false, 1);
    bench.sleep(1);
    bench.poll(1, false, NOTHING);
    bench.wait_queue.leave(1);
    let next = bench.wait_queue.join(WaitMode::Join);
    bench.poll(next, false, NOTHING);
    assert_eq!(bench.sleep(next), ms(400));
}

#[test]
fn the_timer_is_the_earlier_of_the_next_moment_and_the_safety_poll() {
    let mut bench = Bench::new(true, 1);
    assert_eq!(bench.sleep(1), SAFETY);
    bench.poll(1, false, PollHint::At(ms(70)));
    assert_eq!(bench.sleep(1), ms(70));
    bench.poll(1, false, PollHint::At(Duration::MAX));
    assert_eq!(bench.sleep(1), SAFETY);
}

#[test]
fn a_contended_poll_is_repeated_with_backoff() {
    let mut bench = Bench::new(true, 1);
    let contended = PollHint::Contended(None);
    bench.sleep(1);
    for expected in [1, 2, 4] {
        bench.poll(1, false, contended);
        assert_eq!(bench.sleep(1), ms(expected));
    }
    bench.wait_queue.notify();
    bench.poll(1, false, contended);
    assert_eq!(bench.sleep(1), ms(1));
}

#[test]
fn a_long_lock_does_not_delay_work_that_comes_due() {
    let mut bench = Bench::new(true, 1);
    for _ in 0..20 {
        bench.sleep(1);
        bench.poll(1, false, PollHint::Contended(None));
    }
    assert_eq!(bench.sleep(1), ms(1000));
    bench.poll(1, false, PollHint::Contended(Some(ms(70))));
    assert_eq!(bench.sleep(1), ms(70));
}

#[test]
fn a_waiter_does_not_give_up_on_a_poll_that_met_a_lock() {
    let mut bench = Bench::new(true, 1);
    bench.sleep(1);
    bench.poll(1, false, PollHint::Contended(None));
    assert_eq!(bench.expire(1, WaitMode::Join), Step::Poll);
}

#[test]
fn a_limit_means_sleep_until_its_time_or_a_notification() {
    let mut bench = Bench::new(true, 1);
    bench.sleep(1);
    bench.poll(1, false, PollHint::Limited(Some(ms(70))));
    assert_eq!(bench.sleep(1), ms(70));
    bench.poll(1, false, PollHint::Limited(None));
    assert_eq!(bench.next(1), Step::Sleep(Some(bench.now + SAFETY)));
    bench.wait_queue.notify();
    assert_eq!(bench.next(1), Step::Poll);
}

#[test]
fn a_rescan_is_made_by_the_same_waiter() {
    let mut bench = Bench::new(true, 3);
    bench.wait_queue.notify();
    bench.poll(3, false, PollHint::Rescan);
    bench.poll(3, false, NOTHING);
    assert_eq!(bench.signalled(), [3]);
}

#[test]
fn notifications_merge_and_wake_only_the_newest() {
    let mut bench = Bench::new(true, 3);
    (0..100).for_each(|_| bench.wait_queue.notify());
    assert_eq!(bench.signalled(), [3]);
    bench.poll(3, true, NOTHING);
    assert!(bench.signalled().is_empty());
}

#[test]
fn a_poll_that_saw_more_wakes_that_many() {
    let mut bench = Bench::new(true, 5);
    bench.wait_queue.notify();
    bench.poll(5, true, PollHint::Ready(2));
    assert_eq!(bench.signalled(), [5, 4, 3]);
    let newcomer = bench.wait_queue.join(WaitMode::Resume);
    assert_eq!(bench.next(newcomer), Step::Poll);
}

#[test]
fn a_poll_that_saw_more_counts_those_already_woken() {
    let mut bench = Bench::new(true, 6);
    bench.wait_queue.notify();
    assert_eq!(bench.next(6), Step::Poll);
    bench.wait_queue.notify();
    bench.wait_queue.polled(6, true, PollHint::Ready(9), bench.now, 0.0);
    assert_eq!(bench.signalled(), [6, 5, 4, 3, 2, 1]);
}

#[test]
fn a_resumed_wait_polls_only_with_cause() {
    let mut bench = Bench::new(true, 1);
    bench.wait_queue.notify();
    bench.poll(1, true, NOTHING);
    let resumed = bench.wait_queue.join(WaitMode::Resume);
    assert_eq!(bench.sleep(resumed), SAFETY);
}

#[test]
fn the_timer_passes_on_when_its_holder_leaves() {
    let mut bench = Bench::new(true, 2);
    bench.wait_queue.leave(1);
    assert_eq!(bench.signalled(), [2]);
    assert_eq!(bench.sleep(2), SAFETY);
}

#[test]
fn a_change_of_mode_polls_again() {
    let mut bench = Bench::new(false, 1);
    bench.wait_queue.set_listening(false);
    assert!(bench.signalled().is_empty());
    bench.wait_queue.set_listening(true);
    bench.poll(1, false, NOTHING);
    bench.wait_queue.set_listening(false);
    bench.poll(1, false, NOTHING);
    assert_eq!(bench.sleep(1), ms(200));
}

#[test]
fn a_waiter_gives_up_only_if_the_queue_is_known_to_be_empty() {
    assert_eq!(Bench::new(true, 2).expire(2, WaitMode::Join), Step::GiveUp);
    assert_eq!(Bench::new(true, 2).expire(1, WaitMode::Verify), Step::GiveUp);
    assert_eq!(Bench::new(true, 2).expire(2, WaitMode::Verify), Step::Poll);
    // While polling, nobody has polled since the second joined.
    assert_eq!(Bench::new(false, 2).expire(1, WaitMode::Join), Step::GiveUp);
    assert_eq!(Bench::new(false, 2).expire(2, WaitMode::Join), Step::Poll);
    assert_eq!(Bench::new(false, 2).expire(2, WaitMode::Resume), Step::GiveUp);

    // Another has been woken, or is polling and may be failing to reach the server.
    let mut bench = Bench::new(true, 3);
    bench.wait_queue.notify();
    assert_eq!(bench.expire(1, WaitMode::Join), Step::Poll);
    assert_eq!(bench.expire(2, WaitMode::Join), Step::Poll);
}

#[test]
fn a_wake_up_or_a_poll_that_its_waiter_abandons_passes_on() {
    for polling in [false, true] {
        let mut bench = Bench::new(true, 3);
        bench.wait_queue.notify();
        assert_eq!(bench.next(3), Step::Poll);
        if !polling {
            bench.wait_queue.polled(3, false, PollHint::Ready(1), bench.now, 0.0);
        }
        bench.wait_queue.leave(3);
        assert_eq!(bench.next(2), Step::Poll);
    }
}

#[test]
fn work_that_a_poll_left_is_remembered_while_nobody_waits() {
    let mut bench = Bench::new(true, 1);
    bench.wait_queue.notify();
    assert_eq!(bench.next(1), Step::Poll);
    bench.wait_queue.notify();
    bench.wait_queue.polled(1, true, NOTHING, bench.now, 0.0);
    let resumed = bench.wait_queue.join(WaitMode::Resume);
    bench.poll(resumed, true, PollHint::Ready(1));
    assert!(bench.wait_queue.schedule.is_stale());
}

#[test]
fn an_earlier_moment_wakes_the_timers_holder() {
    let mut bench = Bench::new(true, 2);
    bench.wait_queue.notify();
    bench.poll(2, true, PollHint::At(ms(70)));
    assert_eq!((bench.signalled(), bench.sleep(1)), (vec![2, 1], ms(70)));
}
