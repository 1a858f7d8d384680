//! The two numbers that name a claim in the database.

/// Names one claim, for the SQL function `ack(id, token)`.
///
/// With it, a claim can be acked in the transaction of any driver, such as Diesel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub(crate) id: i64,
    pub(crate) token: i64,
}

impl Receipt {
    /// The first argument. It is the id of the task, or of a batch's first message.
    pub fn id(&self) -> i64 {
        self.id
    }

    /// The second argument. It changes each time the task or key is claimed.
    pub fn token(&self) -> i64 {
        self.token
    }
}
