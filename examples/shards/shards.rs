//! Chooses a tenant's server.

use anyhow::{Result, ensure};
use pgwake::{Broker, Queue};

/// The queues of one name on several independent servers.
pub struct Shards(Vec<(String, Queue)>);

impl Shards {
    /// Each server has a name, which must stay the same when its address changes, and a broker.
    pub fn new<'a>(servers: impl IntoIterator<Item = (&'a str, &'a Broker)>, queue: &str) -> Result<Self> {
        let shard = |(name, broker): (&str, &Broker)| Ok((name.to_owned(), broker.queue(queue)?));
        let shards = servers.into_iter().map(shard).collect::<Result<Vec<_>>>()?;
        ensure!(!shards.is_empty(), "there must be at least one server");
        Ok(Self(shards))
    }

    /// The queue on the server whose name gives the highest hash together with the tenant. This is rendezvous
    /// hashing: a new server takes its share of the tenants, and no other tenant moves.
    pub fn queue_for(&self, tenant: &str) -> &Queue {
        let (_, queue) =
            self.0.iter().max_by_key(|(server, _)| stable_hash(server, tenant)).expect("`new` checks this");
        queue
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.0.iter().map(|(_, queue)| queue)
    }
}

/// FNV-1a, and a last mixing step because its high bits hardly depend on the last bytes. All producers must agree
/// on the result, so the standard library's hasher, which may change between releases, would not do.
fn stable_hash(server: &str, tenant: &str) -> u64 {
    let bytes = server.bytes().chain([0]).chain(tenant.bytes());
    let hash =
        bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
