use super::*;

const SAFETY: Duration = Duration::from_secs(30);
const NOTHING: PollHint = PollHint { more: 0, next_in: None, contended: false };

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

/// A wait_queue in virtual time.
struct Bench {
    wait_queue: WaitQueue,
    now: Instant,
}

impl Bench {
    /// Waiters 1 to `sleepers`, asleep after one empty poll.
    fn new(listening: bool, sleepers: u64) -> Self {
        let now = Instant::now();
        let mut bench = Self { wait_queue: WaitQueue::new(Backoff::default(), SAFETY, now), now };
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
    bench.poll(1, false, PollHint { next_in: Some(ms(70)), ..NOTHING });
    assert_eq!(bench.sleep(1), ms(70));
    bench.poll(1, false, PollHint { next_in: Some(Duration::MAX), ..NOTHING });
    assert_eq!(bench.sleep(1), SAFETY);
}

#[test]
fn an_unsure_look_is_repeated_with_backoff() {
    let mut bench = Bench::new(true, 1);
    let contended = PollHint { contended: true, ..NOTHING };
    bench.sleep(1);
    for expected in [2, 4, 8] {
        bench.poll(1, false, contended);
        assert_eq!(bench.sleep(1), ms(expected));
    }
    bench.wait_queue.notify();
    bench.poll(1, false, contended);
    assert_eq!(bench.sleep(1), ms(2));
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
fn a_look_that_saw_more_wakes_that_many() {
    let mut bench = Bench::new(true, 5);
    bench.wait_queue.notify();
    bench.poll(5, true, PollHint { more: 2, ..NOTHING });
    assert_eq!(bench.signalled(), [5, 4, 3]);
    let newcomer = bench.wait_queue.join(WaitMode::Resume);
    assert_eq!(bench.next(newcomer), Step::Poll);
}

#[test]
fn a_look_that_saw_more_counts_those_already_woken() {
    let mut bench = Bench::new(true, 6);
    bench.wait_queue.notify();
    assert_eq!(bench.next(6), Step::Poll);
    bench.wait_queue.notify();
    bench.wait_queue.polled(6, true, PollHint { more: 9, ..NOTHING }, bench.now, 0.0);
    assert_eq!(bench.signalled(), [6, 5, 4, 3, 2, 1]);
}

#[test]
fn a_resumed_wait_looks_only_with_cause() {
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
fn a_change_of_mode_looks_again() {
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
fn a_waiter_gives_up_only_if_it_can_vouch_for_an_empty_queue() {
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
fn a_wake_up_or_a_look_that_its_waiter_abandons_passes_on() {
    for polling in [false, true] {
        let mut bench = Bench::new(true, 3);
        bench.wait_queue.notify();
        assert_eq!(bench.next(3), Step::Poll);
        if !polling {
            bench.wait_queue.polled(3, false, PollHint { more: 1, ..NOTHING }, bench.now, 0.0);
        }
        bench.wait_queue.leave(3);
        assert_eq!(bench.next(2), Step::Poll);
    }
}

#[test]
fn work_that_a_look_left_is_remembered_while_nobody_waits() {
    let mut bench = Bench::new(true, 1);
    bench.wait_queue.notify();
    assert_eq!(bench.next(1), Step::Poll);
    bench.wait_queue.notify();
    bench.wait_queue.polled(1, true, NOTHING, bench.now, 0.0);
    let resumed = bench.wait_queue.join(WaitMode::Resume);
    bench.poll(resumed, true, PollHint { more: 1, ..NOTHING });
    assert!(bench.wait_queue.stale);
}

#[test]
fn an_earlier_moment_nudges_the_timers_holder() {
    let mut bench = Bench::new(true, 2);
    bench.wait_queue.notify();
    bench.poll(2, true, PollHint { next_in: Some(ms(70)), ..NOTHING });
    assert_eq!((bench.signalled(), bench.sleep(1)), (vec![2, 1], ms(70)));
}
