//! Which queue to claim from next, and how much.
//!
//! The threads are shared out here, when tasks are claimed. The buffers hold only about 50 ms of work, so
//! the order in which executors empty them hardly matters.

use std::time::Instant;

use super::queue::QueueState;
use super::{BrokerId, BrokerState, QueueId, WorkerState};
use crate::claim::Demand;
use crate::worker::policy::{MAX_CLAIM, Room};

/// Claiming from a broker pauses while this much is waiting to be settled there.
const MAX_UNSETTLED: usize = 2000;
const MAX_UNSETTLED_BYTES: usize = 16 << 20;

pub(super) enum Choice {
    Claim {
        broker: BrokerId,
        queue: QueueId,
        demand: Demand,
    },
    /// A queue may have work, but the handlers have enough for now.
    HandlersBusy,
    NoWork,
}

/// How much of the pool the queues' claims take up.
#[derive(Default)]
struct Load {
    /// Handler calls that have a thread, or are waiting for any thread.
    calls: usize,
    /// Threads that are in slow handlers, and so are not about to be free.
    slow_threads: usize,
    bytes: usize,
}

impl WorkerState {
    /// Wakes a fetcher if there is something for it to claim.
    pub(super) fn offer_capacity(&mut self, now: Instant) {
        if self.brokers.values().any(|broker| !broker.sleeping_fetchers.is_empty() && broker.woken_fetchers.is_empty())
            && let Choice::Claim { broker, .. } = self.choose(None, now)
            && let Some(broker) = self.brokers.get_mut(&broker)
        {
            broker.wake_fetcher(&mut self.effects);
        }
    }

    /// Chooses among the queues whose brokers have a free fetcher. The fetcher of `asking` counts as free.
    ///
    /// The highest rank wins, and within it the queue that has used the least time for its weight. If the pool
    /// has no room for that queue's tasks yet, no other queue is chosen, or fast tasks that are claimed ahead
    /// would keep slow ones out for ever.
    pub(super) fn choose(&self, asking: Option<BrokerId>, now: Instant) -> Choice {
        let mut best: Option<(f64, QueueId, &QueueState, &BrokerState)> = None;
        let (mut weight_of_rank, mut held_back) = (0, false);
        for (id, queue, weight) in self.candidates() {
            let Some(broker) = self.brokers.get(&queue.broker) else { continue };
            if !(asking == Some(queue.broker) || broker.has_free_fetcher()) || broker.is_paused(now) {
                continue;
            }
            let capped = queue.max_threads < self.threads && demand(queue, broker, own_room(queue, now)).is_none();
            if capped || broker.must_settle_first() {
                held_back = true;
                continue;
            }
            let (options, finish) = (&queue.served.options, queue.virtual_finish(self.virtual_clock_of(queue), now));
            match best.map(|(best_finish, best_id, best, _)| (best.served.options.rank, (best_finish, best_id))) {
                Some((rank, _)) if options.rank < rank => continue,
                Some((rank, best_order)) if options.rank == rank => {
                    weight_of_rank += weight;
                    if (finish, id) >= best_order {
                        continue;
                    }
                }
                _ => weight_of_rank = weight,
            }
            best = Some((finish, id, queue, broker));
        }
        let Some((_, id, queue, broker)) = best else {
            return if held_back { Choice::HandlersBusy } else { Choice::NoWork };
        };

        let mut room = self.room_for(queue, now);
        if queue.prefetch.is_slow() {
            // Slow tasks keep their threads for long, so the idle threads are divided among the queues now.
            room.idle = (room.idle * queue.served.options.weight).div_ceil(weight_of_rank);
        }
        demand(queue, broker, room).map_or(Choice::HandlersBusy, |demand| Choice::Claim {
            broker: queue.broker,
            queue: id,
            demand,
        })
    }

    /// The queues that may be the next to be claimed from, each with the weight that it stands for. Those that hold
    /// claims are few, and each stands for itself. The first of a line stands for all of its rank there.
    pub(super) fn candidates(&self) -> impl Iterator<Item = (QueueId, &QueueState, usize)> {
        let holding = self.holding_queues().filter(|(id, _)| self.claimable.contains(id));
        let waiting = self.brokers.values().filter_map(|broker| broker.line.first());
        (holding.map(|(id, queue)| (id, queue, queue.served.options.weight)))
            .chain(waiting.filter_map(|(id, weight)| Some((id, self.queues.get(&id)?, weight))))
    }

    /// Only queues of one rank are compared, so each rank has a clock of its own.
    fn virtual_clock_of(&self, queue: &QueueState) -> f64 {
        self.virtual_clocks.get(&queue.served.options.rank).copied().unwrap_or_default()
    }

    /// The room that both the queue's cap and the pool leave.
    fn room_for(&self, queue: &QueueState, now: Instant) -> Room {
        let (threads, mut load) = (self.threads, Load::default());
        for (_, other) in self.holding_queues() {
            // Calls beyond a cap wait for that queue's own threads, and keep no other queue from an idle one.
            let calls = other.calls(now);
            load.calls += if other.max_threads < threads { calls.min(other.max_threads) } else { calls };
            load.bytes += other.held_bytes();
            if other.prefetch.is_slow() && !std::ptr::eq(other, queue) {
                load.slow_threads += other.running();
            }
        }
        let own = own_room(queue, now);
        Room {
            threads: own.threads.min(threads.saturating_sub(load.slow_threads)),
            idle: own.idle.min(threads.saturating_sub(load.calls)),
            waiting: own.waiting.max(load.calls.saturating_sub(threads)),
            bytes: load.bytes,
        }
    }
}

/// The room that the queue would have if it were alone in the pool.
fn own_room(queue: &QueueState, now: Instant) -> Room {
    let (threads, calls) = (queue.max_threads, queue.calls(now));
    Room {
        threads,
        idle: threads.saturating_sub(calls),
        waiting: calls.saturating_sub(threads),
        bytes: queue.held_bytes(),
    }
}

fn demand(queue: &QueueState, broker: &BrokerState, room: Room) -> Option<Demand> {
    if !queue.is_bulk() {
        return queue.prefetch.demand(room, broker.scaler.target());
    }
    // A bulk is claimed only for idle threads, and the claim first fills the bulk that has been begun.
    let size = queue.served.bulk_size;
    let begun = (queue.buffered() + queue.requested) % size;
    (room.idle > 0).then(|| Demand { now: (room.idle * size - begun).min(MAX_CLAIM), ..Demand::default() })
}

impl BrokerState {
    fn must_settle_first(&self) -> bool {
        self.cannot_settle || self.unsettled >= MAX_UNSETTLED || self.unsettled_bytes >= MAX_UNSETTLED_BYTES
    }

    pub(super) fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| now < until)
    }
}
