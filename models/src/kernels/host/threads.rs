//! Dividing work among this process's threads.

use rayon::prelude::*;

/// Fewer multiply-adds than this are not worth handing to another thread.
const SMALLEST_SHARE: usize = 1 << 20;

/// Calls `work` on each task. All of them together take about as long as `cost` multiply-adds.
pub fn spread<T: Send>(tasks: impl Iterator<Item = T>, cost: usize, work: impl Fn(T) + Sync + Send) {
    if cost < 2 * SMALLEST_SHARE || rayon::current_num_threads() == 1 {
        return tasks.for_each(work);
    }
    let tasks: Vec<T> = tasks.collect();
    let at_least = (SMALLEST_SHARE * tasks.len()).div_ceil(cost);
    tasks.into_par_iter().with_min_len(at_least).for_each(work);
}
