use super::*;

const SAFETY: Duration = Duration::from_secs(30);
const NOTHING: Outlook = Outlook { more: 0, next_in: None, unsure: false };

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

/// A roster in virtual time.
struct Bench {
    roster: Roster,
    now: Instant,
}

impl Bench {
    /// Waiters 1 to `sleepers`, asleep after one empty look.
    fn new(listening: bool, sleepers: u64) -> Self {
        let now = Instant::now();
        let mut bench = Self { roster: Roster::new(Backoff::default(), SAFETY, now), now };
        bench.roster.set_listening(listening);
        let first = bench.roster.join(Entry::Join);
        bench.look(first, false, NOTHING);
        for _ in 1..sleepers {
            let id = bench.roster.join(Entry::Join);
            assert_eq!(bench.next(id), Step::Sleep(None));
        }
        bench.nudged();
        bench
    }

    fn next(&mut self, id: Id) -> Step {
        self.roster.next(id, Entry::Join, false, self.now, 0.0)
    }

    fn expire(&mut self, id: Id, entry: Entry) -> Step {
        self.roster.next(id, entry, true, self.now, 0.0)
    }

    fn look(&mut self, id: Id, found: bool, outlook: Outlook) {
        assert_eq!(self.next(id), Step::Look);
        self.roster.looked(id, found, outlook, self.now, 0.0);
    }

    /// Lets `id` sleep out the timer that it holds, and returns how long that was.
    fn sleep(&mut self, id: Id) -> Duration {
        let Step::Sleep(Some(until)) = self.next(id) else { panic!("{id} does not hold the timer") };
        until - std::mem::replace(&mut self.now, until)
    }

    fn nudged(&mut self) -> Vec<Id> {
        self.roster.nudges().collect()
    }
}

#[test]
fn polling_backs_off_and_work_resets_it() {
    let mut bench = Bench::new(false, 1);
    for expected in [200, 400, 800, 1600, 2000] {
        assert_eq!(bench.sleep(1), ms(expected));
        bench.look(1, false, NOTHING);
    }
    assert_eq!(bench.sleep(1), ms(2000));
    bench.look(1, true, NOTHING);
    let next = bench.roster.join(Entry::Resume);
    bench.look(next, false, NOTHING);
    assert_eq!(bench.sleep(next), ms(200));
}

#[test]
fn the_backoff_carries_over_to_the_next_call_and_only_the_timer_grows_it() {
    let mut bench = Bench::new(false, 1);
    bench.sleep(1);
    bench.look(1, false, NOTHING);
    bench.roster.leave(1);
    let next = bench.roster.join(Entry::Join);
    bench.look(next, false, NOTHING);
    assert_eq!(bench.sleep(next), ms(400));
}

#[test]
fn the_timer_is_the_earlier_of_the_next_moment_and_the_safety_poll() {
    let mut bench = Bench::new(true, 1);
    assert_eq!(bench.sleep(1), SAFETY);
    bench.look(1, false, Outlook { next_in: Some(ms(70)), ..NOTHING });
    assert_eq!(bench.sleep(1), ms(70));
    bench.look(1, false, Outlook { next_in: Some(Duration::MAX), ..NOTHING });
    assert_eq!(bench.sleep(1), SAFETY);
}

#[test]
fn an_unsure_look_is_repeated_with_backoff() {
    let mut bench = Bench::new(true, 1);
    let unsure = Outlook { unsure: true, ..NOTHING };
    bench.sleep(1);
    for expected in [2, 4, 8] {
        bench.look(1, false, unsure);
        assert_eq!(bench.sleep(1), ms(expected));
    }
    bench.roster.notify();
    bench.look(1, false, unsure);
    assert_eq!(bench.sleep(1), ms(2));
}

#[test]
fn notifications_merge_and_wake_only_the_newest() {
    let mut bench = Bench::new(true, 3);
    (0..100).for_each(|_| bench.roster.notify());
    assert_eq!(bench.nudged(), [3]);
    bench.look(3, true, NOTHING);
    assert!(bench.nudged().is_empty());
}

#[test]
fn a_look_that_saw_more_wakes_that_many() {
    let mut bench = Bench::new(true, 5);
    bench.roster.notify();
    bench.look(5, true, Outlook { more: 2, ..NOTHING });
    assert_eq!(bench.nudged(), [5, 4, 3]);
    let newcomer = bench.roster.join(Entry::Resume);
    assert_eq!(bench.next(newcomer), Step::Look);
}

#[test]
fn a_look_that_saw_more_counts_those_already_woken() {
    let mut bench = Bench::new(true, 6);
    bench.roster.notify();
    assert_eq!(bench.next(6), Step::Look);
    bench.roster.notify();
    bench.roster.looked(6, true, Outlook { more: 9, ..NOTHING }, bench.now, 0.0);
    assert_eq!(bench.nudged(), [6, 5, 4, 3, 2, 1]);
}

#[test]
fn a_resumed_wait_looks_only_with_cause() {
    let mut bench = Bench::new(true, 1);
    bench.roster.notify();
    bench.look(1, true, NOTHING);
    let resumed = bench.roster.join(Entry::Resume);
    assert_eq!(bench.sleep(resumed), SAFETY);
}

#[test]
fn the_timer_passes_on_when_its_holder_leaves() {
    let mut bench = Bench::new(true, 2);
    bench.roster.leave(1);
    assert_eq!(bench.nudged(), [2]);
    assert_eq!(bench.sleep(2), SAFETY);
}

#[test]
fn a_change_of_mode_looks_again() {
    let mut bench = Bench::new(false, 1);
    bench.roster.set_listening(false);
    assert!(bench.nudged().is_empty());
    bench.roster.set_listening(true);
    bench.look(1, false, NOTHING);
    bench.roster.set_listening(false);
    bench.look(1, false, NOTHING);
    assert_eq!(bench.sleep(1), ms(200));
}

#[test]
fn a_waiter_gives_up_only_if_it_can_vouch_for_an_empty_queue() {
    assert_eq!(Bench::new(true, 2).expire(2, Entry::Join), Step::GiveUp);
    assert_eq!(Bench::new(true, 2).expire(1, Entry::Verify), Step::GiveUp);
    assert_eq!(Bench::new(true, 2).expire(2, Entry::Verify), Step::Look);
    // While polling, nobody has looked since the second joined.
    assert_eq!(Bench::new(false, 2).expire(1, Entry::Join), Step::GiveUp);
    assert_eq!(Bench::new(false, 2).expire(2, Entry::Join), Step::Look);
    assert_eq!(Bench::new(false, 2).expire(2, Entry::Resume), Step::GiveUp);

    // Another has been woken, or is looking and may be failing to reach the server.
    let mut bench = Bench::new(true, 3);
    bench.roster.notify();
    assert_eq!(bench.expire(1, Entry::Join), Step::Look);
    assert_eq!(bench.expire(2, Entry::Join), Step::Look);
}

#[test]
fn a_wake_up_or_a_look_that_its_waiter_abandons_passes_on() {
    for looking in [false, true] {
        let mut bench = Bench::new(true, 3);
        bench.roster.notify();
        assert_eq!(bench.next(3), Step::Look);
        if !looking {
            bench.roster.looked(3, false, Outlook { more: 1, ..NOTHING }, bench.now, 0.0);
        }
        bench.roster.leave(3);
        assert_eq!(bench.next(2), Step::Look);
    }
}

#[test]
fn work_that_a_look_left_is_remembered_while_nobody_waits() {
    let mut bench = Bench::new(true, 1);
    bench.roster.notify();
    assert_eq!(bench.next(1), Step::Look);
    bench.roster.notify();
    bench.roster.looked(1, true, NOTHING, bench.now, 0.0);
    let resumed = bench.roster.join(Entry::Resume);
    bench.look(resumed, true, Outlook { more: 1, ..NOTHING });
    assert!(bench.roster.stale);
}

#[test]
fn an_earlier_moment_nudges_the_timers_holder() {
    let mut bench = Bench::new(true, 2);
    bench.roster.notify();
    bench.look(2, true, Outlook { next_in: Some(ms(70)), ..NOTHING });
    assert_eq!((bench.nudged(), bench.sleep(1)), (vec![2, 1], ms(70)));
}
