//! Random operations on both kinds of queue, compared after each step with an in-memory model.

mod limits;
mod mixed;
mod oracle;
mod waits;

use std::time::Duration;

use fastrand::Rng;
use oracle::{Item, MAX_BATCH, Oracle, Phase, Settle};
use pgwake::postgres::Client;
use pgwake::{Backoff, Batch, Claim, ErrorKind, KeyedQueue, Kind, NewTask, Outcome, Queue, Task};

use crate::support::NEVER;
use crate::support::db::Db;

/// Moves every stored time two hours back, which is longer than any lease or delay here.
const PASS_TIME: &str = "
    UPDATE pgwake.work SET scan_at = scan_at - '2h'::interval, due_at = due_at - '2h'::interval,
        lease_until = lease_until - '2h'::interval,
        order_at = CASE WHEN order_at > 'epoch' THEN order_at - '2h'::interval ELSE order_at END;
    UPDATE pgwake.turn SET at = at - '2h'::interval, covers_from = covers_from - '2h'::interval;
    UPDATE pgwake.key_lease SET revoked_until = revoked_until - '2h'::interval;
    UPDATE pgwake.dedup SET forget_at = forget_at - '2h'::interval WHERE scope = 'busy';
    UPDATE pgwake.limit_usage
    SET slices = ARRAY(SELECT ROW(last_start - '2h'::interval, starts)::pgwake.rate_slice FROM unnest(slices))";

enum Held {
    Task(Task),
    Batch(Batch),
}

struct Run {
    db: Db<'static>,
    client: Client,
    plain: Queue,
    keyed: KeyedQueue,
    rng: Rng,
    oracle: Oracle,
    held: Vec<(usize, Held)>,
    claims: usize,
    /// Whether this run has tenants and limits. Without them, claims take the plain path.
    limited: bool,
    view: Option<pgwake::postgres::Statement>,
}

impl Run {
    fn step(&mut self) {
        let keyed = self.rng.bool();
        let ids = Vec::from_iter(self.oracle.items.keys().rev().take(12).copied());
        let id = self.rng.choice(ids).unwrap_or(404);
        match self.rng.u32(..if self.limited { 103 } else { 100 }) {
            0..28 => self.enqueue(keyed),
            28..56 => self.fetch(keyed),
            56..84 if !self.held.is_empty() => match self.held.swap_remove(self.rng.usize(..self.held.len())) {
                (claim, Held::Task(task)) => self.settle(claim, task, Held::Task),
                (claim, Held::Batch(batch)) => self.settle(claim, batch, Held::Batch),
            },
            84..88 => {
                self.db.execute_in(&mut self.client, PASS_TIME);
                self.oracle.pass_time();
                if self.limited {
                    self.change_rates();
                }
            }
            88..92 => assert_eq!(self.db.broker.cancel(id.into()).unwrap(), self.oracle.cancel(id)),
            92..96 => assert_eq!(self.db.broker.retry(id.into()).ok(), self.oracle.retry(id)),
            96..98 => self.pause(keyed),
            100.. => self.change_concurrency(keyed),
            _ => self.wait(id),
        }
        self.oracle.forget_absent_tenants();
        assert_eq!(self.view(), self.oracle.view());
    }

    fn view(&mut self) -> Vec<(i64, String, u32)> {
        // Planning the view takes longer than a step, so it is planned once.
        let sql = self.db.sql("SELECT id, state, attempt FROM pgwake.tasks ORDER BY id");
        let statement = self.view.get_or_insert_with(|| self.client.prepare(&sql).unwrap());
        let rows = self.client.query(&*statement, &[]).unwrap();
        rows.iter().map(|row| (row.get(0), row.get(1), row.get::<_, i32>(2) as u32)).collect()
    }

    fn enqueue(&mut self, keyed: bool) {
        let delayed = self.rng.u8(..5) == 0;
        let key: Option<String> = keyed.then(|| self.rng.char('a'..='c').into());
        let tenant = key.as_deref().map_or_else(|| limits::TENANTS[self.rng.usize(..3)], limits::tenant_of);
        let item = Item {
            key,
            tenant: if self.limited { tenant } else { "" },
            priority: self.rng.i16(0..3),
            max_attempts: self.rng.u32(1..=4),
            dedup_key: (self.rng.u8(..4) == 0).then(|| self.rng.char('x'..='y').into()),
            kept: self.rng.u8(..4) == 0,
            attempt: 0,
            phase: if delayed { Phase::Scheduled } else { Phase::Ready },
            claim: None,
            place: self.oracle.next_place(delayed),
        };
        let mut task = NewTask::new("x").priority(item.priority).max_attempts(item.max_attempts);
        task = task.delay(if delayed { NEVER } else { Duration::ZERO });
        task = item.dedup_key.iter().fold(task, NewTask::dedup_key);
        task = if item.tenant.is_empty() { task } else { task.tenant(item.tenant) };
        task = if item.kept { task.keep(NEVER) } else { task };

        let mut transaction = self.client.transaction().unwrap();
        let in_transaction = self.rng.bool();
        let sent = match (&item.key, in_transaction) {
            (None, false) => self.plain.enqueue(task),
            (None, true) => self.plain.enqueue_in(&mut transaction, task),
            (Some(key), false) => self.keyed.enqueue(key, task),
            (Some(key), true) => self.keyed.enqueue_in(&mut transaction, key, task),
        };
        let sent = sent.unwrap();
        let existing = self.oracle.holder_of(&item);
        assert_eq!((!sent.is_new()).then_some(sent.id().get()), existing);
        if sent.is_new() && (!in_transaction || self.rng.u8(..4) > 0) {
            transaction.commit().unwrap();
            self.oracle.items.insert(sent.id().get(), item);
        }
    }

    fn fetch(&mut self, keyed: bool) {
        let allowed = self.oracle.claimable(keyed);
        let got = match keyed {
            false => {
                self.plain.fetch_blocking(Duration::ZERO).unwrap().map(|task| (vec![task.id().get()], Held::Task(task)))
            }
            true => {
                self.keyed.fetch_blocking(Duration::ZERO).unwrap().map(|batch| {
                    (batch.messages().iter().map(|message| message.id().get()).collect(), Held::Batch(batch))
                })
            }
        };
        let view = self.view();
        self.oracle.notice_burials(|id| view.iter().any(|row| row.0 == id && row.1 == "dead"));
        let Some((ids, held)) = got else { return assert!(allowed.is_empty(), "nothing came of {allowed:?}") };
        assert!(allowed.contains(&ids), "{ids:?} is none of {allowed:?}");
        self.claims += 1;
        self.oracle.start(ids[0]);
        self.oracle.claim(&ids, self.claims);
        self.held.push((self.claims, held));
    }

    fn settle<K: Kind>(&mut self, claim: usize, held: Claim<K>, keep: fn(Claim<K>) -> Held) {
        let holds = self.oracle.holds(claim);
        let check = |result: pgwake::Result<()>| {
            assert_eq!(result.err().map(|error| error.kind()), (!holds).then_some(ErrorKind::LeaseLost))
        };
        let delayed = self.rng.bool();
        let (how, result) = match self.rng.u8(..12) {
            0..4 => (Settle::Ack, held.ack()),
            4..6 => (Settle::Fail, held.fail("no").map(drop)),
            6 => (Settle::Bury, held.fail_permanently("no").map(drop)),
            7 => (Settle::Release { delayed }, held.release(if delayed { NEVER } else { Duration::ZERO })),
            8 => {
                let extended = held.extend(NEVER);
                if extended.is_ok() || !self.oracle.may_have_lost_slot(claim) {
                    check(extended);
                    self.oracle.extend(claim);
                    self.oracle.check_slot(claim);
                }
                return self.held.push((claim, keep(held)));
            }
            9 | 10 => {
                let mut transaction = self.client.transaction().unwrap();
                check(held.ack_in(&mut transaction));
                if holds && delayed {
                    transaction.commit().unwrap();
                    self.oracle.settle(claim, Settle::Ack);
                }
                return;
            }
            _ => return,
        };
        check(result);
        self.oracle.settle(claim, how);
    }

    fn pause(&mut self, keyed: bool) {
        let paused = self.rng.u8(..3) == 0;
        let queue = self.db.broker.queue(if keyed { "k" } else { "q" }).unwrap();
        if paused { queue.pause() } else { queue.resume() }.unwrap();
        self.oracle.paused[usize::from(keyed)] = paused;
    }

    fn wait(&self, id: i64) {
        let expected = match self.oracle.items.get(&id).map(|item| (item.phase, item.kept)) {
            None => Err(ErrorKind::InvalidInput),
            Some((Phase::Done, _)) => Ok(Some(Outcome::Done(Vec::new()))),
            Some((Phase::Cancelled, _)) => Ok(Some(Outcome::Cancelled)),
            Some((Phase::Dead, _)) => {
                return assert!(matches!(self.db.broker.wait(id.into(), NEVER), Ok(Some(Outcome::Dead(_)))));
            }
            Some((_, true)) => Ok(None),
            Some((_, false)) => Err(ErrorKind::InvalidInput),
        };
        assert_eq!(self.db.broker.wait(id.into(), Duration::ZERO).map_err(|error| error.kind()), expected);
    }

    /// Acks everything that is left.
    fn drain(&mut self) {
        self.plain.resume().and(self.keyed.resume()).unwrap();
        self.remove_limits();
        self.db.execute(PASS_TIME);
        std::iter::from_fn(|| self.plain.fetch_blocking(Duration::ZERO).unwrap()).for_each(|task| task.ack().unwrap());
        std::iter::from_fn(|| self.keyed.fetch_blocking(Duration::ZERO).unwrap())
            .for_each(|batch| batch.ack().unwrap());
        assert_eq!(
            ["work", "key_lease WHERE members IS NOT NULL", "dedup WHERE forget_at IS NULL"]
                .map(|table| self.db.count(table)),
            [0; 3]
        );
    }
}

/// `MODEL_SEEDS` sets how many runs there are.
#[test]
fn the_queues_behave_like_the_model() {
    for seed in 0..std::env::var("MODEL_SEEDS").map_or(2, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let db = Db::new();
        let plain = db.queue().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER));
        let keyed = db.keyed().with_lease(NEVER).with_retry_backoff(Backoff::fixed(NEVER)).with_batch_count(MAX_BATCH);
        let (client, rng) = (db.client(), Rng::with_seed(seed));
        let (oracle, limited) = (Oracle::default(), seed % 2 == 1);
        let mut run = Run { db, client, plain, keyed, rng, oracle, held: Vec::new(), claims: 0, limited, view: None };
        (0..600).for_each(|_| run.step());
        assert!(run.claims > 20);
        run.drain();
    }
}
