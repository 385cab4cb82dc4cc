//! Gathers [`Statistics`] in bounded memory, with the same result in whatever order the episodes arrive.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::episode::Episode;
use crate::{ActionKind, HORIZON, Quantiles, Random, Robot, Statistics};

/// Quantiles are exact up to this many rows, and come from a random subsample of at least about half as many above.
const EXACT_ROWS: usize = 1 << 19;

pub(crate) struct Pools {
    state: Mutex<Pool>,
    action: Mutex<Pool>,
    future_state: Option<Mutex<Pool>>,
    touch: Option<Mutex<Pool>>,
}

impl Pools {
    pub fn new(robot: &Robot) -> Pools {
        let pool = |width| Mutex::new(Pool::new(width, EXACT_ROWS));
        Pools {
            state: pool(robot.state_names.len()),
            action: pool(robot.action_names.len()),
            future_state: (!robot.actions_match_state()).then(|| pool(robot.state_names.len())),
            touch: robot.touch.map(|_| pool(robot.touch_width())),
        }
    }

    pub fn add(&self, robot: &Robot, episode: &Episode) {
        let add = |pool: &Mutex<Pool>, rows: &[f32]| {
            pool.lock().unwrap_or_else(PoisonError::into_inner).add(episode.id, rows);
        };
        add(&self.state, &episode.state.values);
        match robot.actions {
            ActionKind::Absolute | ActionKind::Velocity => add(&self.action, &episode.action.values),
            ActionKind::Delta | ActionKind::Eef62 => {
                let chunk = |anchor| episode.action.window(anchor, 0, HORIZON);
                add(&self.action, &targets(episode, chunk, |state, rows| robot.actions_to_targets(state, rows)));
            }
        }
        if let Some(pool) = &self.future_state {
            let chunk = |anchor| episode.state.window(anchor, 1, HORIZON);
            add(pool, &targets(episode, chunk, |state, rows| robot.future_states_to_targets(state, rows)));
        }
        if let (Some(pool), Some(touch)) = (&self.touch, &episode.touch) {
            add(pool, &touch.values);
        }
    }

    /// At least one episode must have been added.
    pub fn statistics(&self) -> Statistics {
        let quantiles = |pool: &Mutex<Pool>| {
            let mut guard = pool.lock().unwrap_or_else(PoisonError::into_inner);
            let pool = std::mem::replace(&mut *guard, Pool::new(0, 0));
            drop(guard);
            pool.quantiles()
        };
        Statistics {
            state: quantiles(&self.state),
            action: quantiles(&self.action),
            future_state: self.future_state.as_ref().map(quantiles),
            touch: self.touch.as_ref().map(quantiles),
        }
    }
}

/// The transformed rows of every chunk that fits in the episode, or of its first chunk if none does.
fn targets(episode: &Episode, chunk: impl Fn(usize) -> Vec<f32>, transform: impl Fn(&[f32], &mut [f32])) -> Vec<f32> {
    let mut all = Vec::new();
    for anchor in 0..=episode.frames().saturating_sub(HORIZON) {
        let mut rows = chunk(anchor);
        transform(episode.state.row(anchor), &mut rows);
        all.append(&mut rows);
    }
    all
}

/// Each row draws a level, which is n or more with probability 2^-n. The pool keeps the rows from the lowest level
/// at which they fit.
struct Pool {
    width: usize,
    capacity: usize,
    lowest_level: u8,
    levels: Vec<u8>,
    rows: Vec<f32>,
    /// Row count and column sums by episode, so that they are added up in one order.
    sums: BTreeMap<u64, (usize, Vec<f64>)>,
}

impl Pool {
    fn new(width: usize, capacity: usize) -> Pool {
        Pool { width, capacity, lowest_level: 0, levels: Vec::new(), rows: Vec::new(), sums: BTreeMap::new() }
    }

    fn add(&mut self, episode: u64, rows: &[f32]) {
        let mut random = Random::new(0, episode, 0, "quantile subsample");
        let mut sums = vec![0.0; self.width];
        for row in rows.chunks_exact(self.width) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            let level = random.below(u64::MAX).leading_zeros() as u8;
            if level >= self.lowest_level {
                self.levels.push(level);
                self.rows.extend_from_slice(row);
            }
            while self.levels.len() > self.capacity {
                self.drop_lowest_level();
            }
        }
        self.sums.insert(episode, (rows.len() / self.width, sums));
    }

    fn drop_lowest_level(&mut self) {
        self.lowest_level += 1;
        let mut kept = 0;
        for row in (0..self.levels.len()).filter(|&row| self.levels[row] >= self.lowest_level) {
            self.rows.copy_within(row * self.width..(row + 1) * self.width, kept * self.width);
            kept += 1;
        }
        self.rows.truncate(kept * self.width);
        self.levels.retain(|&level| level >= self.lowest_level);
    }

    fn quantiles(&self) -> Quantiles {
        let of_column = |column: usize| {
            let mut values: Vec<f32> = self.rows.chunks_exact(self.width).map(|row| row[column]).collect();
            (quantile(&mut values, 0.01), quantile(&mut values, 0.99))
        };
        let (q01, q99) = (0..self.width).into_par_iter().map(of_column).unzip();
        let count: usize = self.sums.values().map(|(count, _)| count).sum();
        let mean = |column: usize| self.sums.values().map(|(_, sums)| sums[column]).sum::<f64>() / count as f64;
        Quantiles { q01, q99, mean: (0..self.width).map(mean).collect() }
    }
}

/// Interpolates linearly between order statistics, as NumPy does by default.
fn quantile(values: &mut [f32], fraction: f64) -> f64 {
    let rank = fraction * (values.len() - 1) as f64;
    let (_, &mut below, above) = values.select_nth_unstable_by(rank as usize, f32::total_cmp);
    let above = above.iter().copied().min_by(f32::total_cmp).unwrap_or(below);
    f64::from(below) + rank.fract() * (f64::from(above) - f64::from(below))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool_of(episodes: impl Iterator<Item = u64>, capacity: usize) -> Pool {
        let mut pool = Pool::new(2, capacity);
        for episode in episodes {
            let rows = (1000 * episode..1000 * (episode + 1)).flat_map(|value| [value as f32, -(value as f32)]);
            pool.add(episode, &rows.collect::<Vec<_>>());
        }
        pool
    }

    #[test]
    fn quantiles_are_exact_within_the_capacity() {
        let quantiles = pool_of(0..1, 1000).quantiles();
        assert!((quantiles.q01[0] - 9.99).abs() < 1e-9 && (quantiles.q99[0] - 989.01).abs() < 1e-9);
        assert_eq!(quantiles.mean, [499.5, -499.5]);
    }

    #[test]
    fn a_full_pool_subsamples_the_same_rows_in_any_order() {
        let (forward, backward) = (pool_of(0..100, 8000), pool_of((0..100).rev(), 8000));
        assert!((3500..=8000).contains(&forward.levels.len()));
        let quantiles = forward.quantiles();
        assert_eq!(quantiles, backward.quantiles());
        assert!((quantiles.q01[0] - 1000.0).abs() < 400.0 && (quantiles.q01[1] + 99_000.0).abs() < 400.0);
    }
}
