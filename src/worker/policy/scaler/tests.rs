use super::*;

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

const SMALL: Stats = Stats { backlog: 10, backlog_age: ms(500), add_rate: 100.0, dispatch_rate: 100.0 };
const LARGE: Stats = Stats { backlog: 1_000_000, ..SMALL };

/// A scaler in virtual time, over a link on which a poll takes 10 ms.
struct Bench {
    scaler: Scaler,
    now: Instant,
}

impl Bench {
    fn new(bounds: Pollers) -> Self {
        Self { scaler: Scaler::new(bounds).unwrap(), now: Instant::now() }
    }

    /// Serves a backlog for `rounds` polls, from a server on which only `useful` pollers get anything.
    /// Returns each new target.
    fn drain(&mut self, rounds: usize, useful: usize, stats: Stats) -> Vec<usize> {
        let mut targets = vec![self.scaler.target()];
        for _ in 0..rounds {
            self.now += ms(10);
            let info = PollInfo { sync_match: false, waited: ms(10), queue_time: AGEING, stats: Some(stats) };
            self.scaler.on_fetch(self.now, &info, self.scaler.target().min(useful));
            targets.push(self.scaler.target());
        }
        targets.dedup();
        targets
    }

    fn fetch(&mut self, sync_match: bool, waited: Duration, queue_time: Duration) -> usize {
        self.now += waited;
        self.scaler.on_fetch(self.now, &PollInfo { sync_match, waited, queue_time, stats: None }, 1);
        self.scaler.target()
    }
}

#[test]
fn an_ageing_backlog_adds_one_poller_every_second_window() {
    assert_eq!(Bench::new(Pollers::between(1, 8)).drain(26, 99, SMALL), [1, 2, 3, 4]);
}

#[test]
fn a_large_backlog_or_outrunning_adds_double_the_pollers() {
    assert_eq!(Bench::new(Pollers::between(1, 12)).drain(100, 99, LARGE), [1, 2, 4, 8, 12]);
    assert_eq!(Bench::new(Pollers::between(1, 8)).drain(100, 99, Stats { add_rate: 121.0, ..SMALL }), [1, 2, 4, 8]);
    assert_eq!(Bench::new(Pollers::between(1, 4)).drain(100, 99, Stats { add_rate: 120.0, ..SMALL }), [1, 2, 3, 4]);
}

#[test]
fn a_backlog_is_large_from_one_seconds_work() {
    let growth = |backlog| Bench::new(Pollers::between(2, 8)).drain(6, 99, Stats { backlog, ..SMALL });
    assert_eq!([199, 200].map(growth), [[2, 3], [2, 4]]);
}

#[test]
fn statistics_can_come_from_elsewhere() {
    let mut bench = Bench::new(Pollers::between(2, 8));
    bench.scaler.on_stats(bench.now, LARGE);
    assert_eq!((0..6).map(|_| bench.fetch(false, ms(10), ms(500))).last(), Some(4));
}

#[test]
fn a_young_backlog_and_quick_sync_matches_change_nothing() {
    let mut bench = Bench::new(Pollers::between(1, 8).initial(3));
    assert!((0..100).all(|_| bench.fetch(false, ms(10), ms(99)) == 3));
    assert!((0..100).all(|_| bench.fetch(true, LONG_WAIT, ms(500)) == 3));
}

#[test]
fn growth_that_does_not_help_is_undone_but_not_for_good() {
    let mut bench = Bench::new(Pollers::between(1, 64));
    assert_eq!(bench.drain(200, 4, LARGE), [1, 2, 4, 8, 4]);
    assert_eq!(bench.drain(300, 99, LARGE), [4, 2, 4, 8, 16, 32, 64]);
}

#[test]
fn growth_from_the_minimum_is_tried_again_after_one_hold() {
    let mut bench = Bench::new(Pollers::between(1, 4));
    assert_eq!(bench.drain(200, 1, LARGE), [1, 2, 1]);
    assert_eq!(bench.drain(50, 99, LARGE), [1, 2, 4]);
}

#[test]
fn pollers_that_have_stopped_helping_go_while_the_backlog_lasts() {
    for handlers_busy in [false, true] {
        let mut bench = Bench::new(Pollers::between(1, 12));
        assert_eq!(bench.drain(100, 99, LARGE), [1, 2, 4, 8, 12]);
        let mut targets = Vec::from_iter((0..250).flat_map(|_| {
            if handlers_busy {
                bench.scaler.on_handlers_busy(bench.now);
            }
            bench.drain(1, 2, LARGE)
        }));
        targets.dedup();
        assert_eq!(targets, [12, 6, 3, 2, 1, 2]);
    }
}

#[test]
fn noise_in_a_long_drain_does_not_pile_up_pollers() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bench = Bench::new(Pollers::default());
    let info = PollInfo { sync_match: false, waited: ms(10), queue_time: AGEING, stats: Some(LARGE) };
    let pollers = (0..10_000).map(|_| {
        bench.now += WINDOW;
        bench.scaler.on_fetch(bench.now, &info, random.usize(70..130));
        bench.scaler.target()
    });
    let mean = pollers.sum::<usize>() as f64 / 10_000.0;
    assert!(mean < 2.0, "{mean} pollers on average, where one does as well");
}

#[test]
fn a_fifth_of_the_promised_gain_is_help() {
    assert_eq!(Bench::new(Pollers::between(20, 40)).drain(50, 25, LARGE), [20, 40]);
    assert_eq!(Bench::new(Pollers::between(20, 40)).drain(50, 23, LARGE), [20, 40, 20]);
}

#[test]
fn busy_handlers_block_growth() {
    let mut bench = Bench::new(Pollers::default());
    for _ in 0..100 {
        assert_eq!(bench.drain(1, 99, LARGE), [1]);
        bench.scaler.on_handlers_busy(bench.now);
    }
}

#[test]
fn a_burst_a_trickle_and_silence_go_up_and_come_back_to_the_minimum() {
    let mut bench = Bench::new(Pollers::between(2, 8));
    assert_eq!(bench.drain(100, 99, LARGE), [2, 4, 8]);
    assert_eq!([0; 3].map(|_| bench.fetch(true, ms(1001), ms(1))), [7, 6, 5]);
    let silence = [0; 4].map(|_| {
        bench.scaler.on_empty(bench.now);
        bench.scaler.target()
    });
    assert_eq!(silence, [4, 3, 2, 2]);
}

#[test]
fn an_overload_halves_once_and_holds_growth_back() {
    let mut bench = Bench::new(Pollers::between(1, 64).initial(16));
    let targets = [0, 1, 249, 250].map(|at| {
        bench.scaler.on_overload(bench.now + ms(at));
        bench.scaler.target()
    });
    assert_eq!(targets, [8, 8, 8, 4]);
    assert_eq!(bench.drain(220, 99, LARGE), [4]);
    assert_eq!(bench.drain(6, 99, LARGE), [4, 8]);
}

#[test]
fn the_minimum_latency_is_learned_from_backlog_polls_and_sets_the_window() {
    let mut bench = Bench::new(Pollers::default());
    bench.fetch(true, ms(1), ms(0));
    assert_eq!(bench.scaler.min_poll_latency(), None);
    let targets = [120, 100, 110, 100, 100].map(|waited| bench.fetch(false, ms(waited), ms(500)));
    assert_eq!((targets, bench.scaler.min_poll_latency()), ([1, 1, 1, 1, 2], Some(ms(100))));
}

#[test]
fn a_fixed_count_stays_and_bad_bounds_are_refused() {
    let mut bench = Bench::new(Pollers::fixed(4));
    assert_eq!(bench.drain(100, 99, LARGE), [4]);
    bench.scaler.on_overload(bench.now);
    assert_eq!(bench.scaler.target(), 4);
    for bounds in [Pollers::fixed(0), Pollers::between(3, 2), Pollers::fixed(1001), Pollers::between(2, 4).initial(5)] {
        assert!(Scaler::new(bounds).unwrap_err().to_string().contains("pollers"));
    }
}
