//! The two kinds of queue, as types.

/// What a queue holds: [`Plain`] or [`Keyed`]. It lets code serve both, and cannot be implemented.
pub trait Kind: sealed::Sealed + Send + Sync + 'static {}

/// Independent tasks: the kind of [`Queue`](crate::Queue) and [`Task`](crate::Task).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Plain;

/// Messages in order for each key: the kind of [`KeyedQueue`](crate::KeyedQueue) and [`Batch`](crate::Batch).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Keyed;

impl Kind for Plain {}
impl Kind for Keyed {}

mod sealed {
    pub trait Sealed {
        const KEYED: bool;
    }

    impl Sealed for super::Plain {
        const KEYED: bool = false;
    }

    impl Sealed for super::Keyed {
        const KEYED: bool = true;
    }
}
