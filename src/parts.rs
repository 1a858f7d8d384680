//! Lets a feature keep its state in a shared handle that knows nothing of the feature.
//!
//! The broker, the queue and the store lie below the folders that add methods to them. If they named each
//! feature's state in a field, imports would run both ways.

use std::any::Any;
use std::sync::OnceLock;

/// At most one value of each type. It is a list that only grows, so reading it takes no lock.
#[derive(Default)]
pub(crate) struct Parts(OnceLock<Box<(Box<dyn Any + Send + Sync>, Parts)>>);

impl Parts {
    /// The value of type `T`, which `make` creates at the first call. `make` must not use the same `Parts`.
    pub fn get_or_init<T: Any + Send + Sync>(&self, make: impl Fn() -> T) -> &T {
        let mut list = self;
        loop {
            let (part, rest) = &**list.0.get_or_init(|| Box::new((Box::new(make()), Self::default())));
            match part.downcast_ref() {
                Some(part) => return part,
                None => list = rest,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_is_made_once() {
        let parts = Parts::default();
        assert_eq!((*parts.get_or_init(|| 1_u8), *parts.get_or_init(|| "first")), (1, "first"));
        assert_eq!((*parts.get_or_init(|| "second"), *parts.get_or_init(|| 2_u8)), ("first", 1));
    }
}
