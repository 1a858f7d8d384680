//! The model in which any two features meet. Each option is drawn independently of the others, between operators'
//! actions, schedules' ticks, durable steps, lapsed leases and steps of the clock in both directions.
//!
//! The other models predict every result for a few features. This one checks that each result keeps the promises.

mod actions;
mod consumer;
mod producer;
mod promises;
mod schedules;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;
use pgwake::postgres::{Client, Statement};
use pgwake::{Backoff, GroupId, KeyedQueue, Queue};

use self::schedules::ModelSchedule;
use super::Held;
use crate::support::NEVER;
use crate::support::db::Db;

/// The model's time is in minutes. Every lease, delay, expiry and window lasts this long.
const HOUR: i64 = 60;

/// No sum of the clock's steps equals this period of rates and holds, so the margin that a rate adds never decides a claim.
const RATE_PERIOD: i64 = 47;

/// Whether the queue is keyed, the tenant, the job name and the dedup key.
type Scope = (bool, Option<&'static str>, Option<&'static str>, char);

/// What was asked of a task, and what the model has learned of it since.
#[derive(Clone, Debug, Default)]
struct Spec {
    /// The payload, which no other enqueue has.
    version: String,
    key: Option<char>,
    tenant: Option<&'static str>,
    scope: Option<Scope>,
    replaces: bool,
    /// When its dedup window ends.
    window_end: Option<i64>,
    expires_at: Option<i64>,
    /// Cleared once that time has come.
    not_before: Option<i64>,
    group: Option<GroupId>,
    after: Option<GroupId>,
    requires_success: bool,
    has_on_dead: bool,
    /// It has never been delayed, held or expired, so only its id decides its place in its key.
    is_in_line: bool,
    replaced_by: Option<i64>,
    /// It was dead when a replacement came.
    is_superseded: bool,
    /// It had expired on its last lease when another task came for its dedup key.
    has_lost_key: bool,
    is_scheduled: bool,
    has_stored_step: bool,
    has_slept: bool,
    /// The number of the only claim that may settle it.
    claim: Option<usize>,
}

/// A task as the view shows it. It is remembered after it has left the view.
#[derive(Clone, Debug, PartialEq)]
struct Seen {
    /// The view's state, or "purged".
    state: String,
    is_spent: bool,
    error: Option<String>,
}

impl Seen {
    fn is_unfinished(&self) -> bool {
        ["scheduled", "ready", "running"].contains(&&*self.state)
    }
}

struct Lease {
    number: usize,
    /// The model drops this to play a holder that has crashed.
    held: Option<Held>,
    ids: Vec<i64>,
    first: Spec,
    until: i64,
    /// Its end has never come, whatever the clock did afterwards.
    is_live: bool,
}

#[derive(Default)]
struct Rules {
    is_paused: bool,
    paused_tenant: Option<&'static str>,
    concurrency: Option<u32>,
    tenant_concurrency: Option<u32>,
    rate: Option<u32>,
    /// The tenant that is held, or none for the whole queue.
    hold: Option<Option<&'static str>>,
    /// Cleared once that time has come.
    held_until: Option<i64>,
    /// When the starts that count against the rate happened.
    starts: Vec<i64>,
}

#[derive(Default)]
struct ModelGroup {
    is_closed: bool,
    is_cancelled: bool,
    has_finished: bool,
}

#[derive(Default)]
struct Model {
    now: i64,
    specs: BTreeMap<i64, Spec>,
    seen: BTreeMap<i64, Seen>,
    leases: Vec<Lease>,
    /// For plain and for keyed.
    rules: [Rules; 2],
    schedules: [Option<ModelSchedule>; 2],
    groups: BTreeMap<GroupId, ModelGroup>,
    /// The task that last took each dedup key.
    last_holders: BTreeMap<Scope, i64>,
    /// The state in which the present action has asked each task to end.
    endings: BTreeMap<i64, &'static str>,
    /// Numbers enqueues and claims.
    count: usize,
    /// Everything that was done, for the report of a failure.
    story: Vec<String>,
    /// The rare events that have happened, so that runs which miss one fail.
    met: BTreeSet<&'static str>,
}

struct Run {
    db: Db<'static>,
    client: Client,
    queries: [Statement; 3],
    plain: Queue,
    keyed: KeyedQueue,
    rng: Rng,
    model: Model,
}

impl Run {
    fn new(seed: u64) -> Self {
        let db = Db::new();
        db.move_clock(&db.value::<String>(schedules::SHIFT_TO_START));
        // The broker's own upkeep would come at moments that no seed decides.
        db.execute(
            "ALTER FUNCTION pgwake.do_upkeep RENAME TO upkeep_now;
             CREATE FUNCTION pgwake.do_upkeep(text[], boolean = false, OUT needed_in float8, OUT problem text, OUT deaths text[])
             LANGUAGE plpgsql AS 'BEGIN END'",
        );
        std::env::var("MODEL_SQL").iter().for_each(|sql| db.execute(sql));
        let mut client = db.client();
        let queries = promises::QUERIES.map(|sql| client.prepare(&db.sql(sql)).unwrap());
        let plain = db.queue().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER));
        let keyed = db.keyed().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER)).with_batch_count(3);
        Self { db, client, queries, plain, keyed, rng: Rng::with_seed(seed), model: Model::default() }
    }

    fn one_in(&mut self, n: u8) -> bool {
        self.rng.u8(..n) == 0
    }

    fn tell(&mut self, event: String) {
        self.model.story.push(format!("{}: {event}", self.model.now));
    }

    fn step(&mut self) {
        let keyed = self.one_in(3);
        match self.rng.u8(..100) {
            0..25 => self.enqueue(keyed),
            25..29 => self.change_schedule(keyed),
            29..55 => _ = self.fetch(keyed),
            55..74 => self.settle(),
            74..79 => {
                let minutes = [-25, -10, 25, 40, 70, 120][self.rng.usize(..6)];
                self.move_clock(minutes);
            }
            79..82 => self.do_upkeep(),
            82..92 => self.repair(keyed),
            92..97 => self.change_a_group(),
            _ => self.change_rules(keyed),
        }
        self.check();
    }

    /// Lifts every obstacle and acks what comes, until nothing is left.
    fn drain(&mut self) {
        [false, true].into_iter().for_each(|keyed| self.set_rules(keyed, Rules::default()));
        [false, true].into_iter().for_each(|keyed| self.remove_schedule(keyed));
        for id in Vec::from_iter(self.model.groups.keys().copied()) {
            self.close_group(id);
            self.check();
        }
        for _ in 0..30 {
            self.move_clock(2 * HOUR);
            self.check();
            self.do_upkeep();
            self.check();
            for keyed in [false, true] {
                while self.fetch(keyed) {
                    self.settle_lease(self.model.leases.len() - 1, 0);
                    self.check();
                }
                self.purge(keyed, pgwake::State::Dead);
                self.check();
            }
            if !self.model.seen.values().any(Seen::is_unfinished) {
                break;
            }
        }
        let tables = ["work", "group_follower", "key_lease WHERE members IS NOT NULL", "dedup WHERE forget_at IS NULL"];
        assert_eq!(tables.map(|table| self.db.count(table)), [0; 4], "{:?}", self.model.seen);
    }
}

fn minutes(count: i64) -> Duration {
    Duration::from_secs(60 * count.unsigned_abs())
}

/// `MODEL_SEEDS` sets how many runs there are, and `MODEL_FIRST_SEED` the first. `MODEL_SQL` is run on each new schema,
/// to plant a fault or to try a fix without a build.
#[test]
fn any_mix_of_features_keeps_the_promises() {
    let number = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, mut failed, mut met) = (number("MODEL_FIRST_SEED", 0), Vec::new(), BTreeSet::new());
    for seed in first..first + number("MODEL_SEEDS", 3) {
        println!("seed {seed}");
        let mut run = Run::new(seed);
        let play = || {
            (0..400).for_each(|_| run.step());
            run.drain();
        };
        if catch_unwind(AssertUnwindSafe(play)).is_err() {
            println!("{}", run.model.story.join("\n"));
            failed.push(seed);
        }
        met.append(&mut run.model.met);
    }
    assert!(failed.is_empty(), "the seeds {failed:?} failed");
    assert_eq!(met.len(), 12, "the runs met only {met:?}");
}
