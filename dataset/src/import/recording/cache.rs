//! Keeps the last few files open that several episodes share.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::Result;

type Slot<T> = Arc<OnceLock<Result<Arc<T>>>>;

pub struct Cache<T> {
    capacity: usize,
    /// The most recently used comes first.
    slots: Mutex<VecDeque<(String, Slot<T>)>>,
}

impl<T> Cache<T> {
    pub fn new(capacity: usize) -> Cache<T> {
        Cache { capacity, slots: Mutex::default() }
    }

    /// Threads that want the same key wait for one of them to open it.
    pub fn get(&self, key: &str, open: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let known = slots.iter().position(|(other, _)| other == key).and_then(|at| slots.remove(at));
        let slot = known.map(|(_, slot)| slot).unwrap_or_default();
        slots.push_front((key.into(), slot.clone()));
        slots.truncate(self.capacity);
        drop(slots);
        slot.get_or_init(|| open().map(Arc::new)).clone()
    }
}
