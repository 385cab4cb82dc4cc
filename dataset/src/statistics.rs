//! q01/q99 normalisation.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A column whose quantiles are closer than this is constant, and normalises to 0.
pub(crate) const CONSTANT_SPREAD: f64 = 1e-6;

/// Computed from the training episodes, at 20 Hz and after the delta transform.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    pub state: Quantiles,
    pub action: Quantiles,
    /// Present only if actions and state differ in layout. Otherwise future states use the actions' quantiles.
    pub future_state: Option<Quantiles>,
    pub touch: Option<Quantiles>,
}

/// One entry for each column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantiles {
    pub q01: Vec<f64>,
    pub q99: Vec<f64>,
    pub mean: Vec<f64>,
}

impl Statistics {
    /// `None` if the other's states or actions are of another width. Touch that it lacks keeps its quantiles.
    pub(crate) fn with_quantiles(&self, other: &Statistics) -> Option<Statistics> {
        let taken = |own: &Quantiles, other: &Quantiles| {
            (own.mean.len() == other.mean.len()).then(|| Quantiles { mean: own.mean.clone(), ..other.clone() })
        };
        let if_both = |own: &Option<Quantiles>, other: &Option<Quantiles>| {
            own.as_ref().zip(other.as_ref()).and_then(|(own, other)| taken(own, other)).or(own.clone())
        };
        Some(Statistics {
            state: taken(&self.state, &other.state)?,
            action: taken(&self.action, &other.action)?,
            future_state: if_both(&self.future_state, &other.future_state),
            touch: if_both(&self.touch, &other.touch),
        })
    }
}

impl Quantiles {
    /// Maps rows of physical values to [-1, 1], clipping what lies outside the quantiles.
    pub fn normalise(&self, rows: &mut [f32]) {
        self.map(rows, |x, low, spread| {
            let y = (2.0 * (x - low) / (spread + 1e-8) - 1.0).clamp(-1.0, 1.0);
            if spread < CONSTANT_SPREAD { 0.0 } else { y }
        });
    }

    /// Maps rows back to physical values, without clipping.
    pub fn denormalise(&self, rows: &mut [f32]) {
        self.map(rows, |y, low, spread| low + (y + 1.0) * spread / 2.0);
    }

    pub(crate) fn columns_spreading(&self, spread: Range<f64>) -> impl Iterator<Item = usize> {
        (0..self.q01.len()).filter(move |&column| spread.contains(&(self.q99[column] - self.q01[column])))
    }

    fn map(&self, rows: &mut [f32], change: impl Fn(f64, f64, f64) -> f64) {
        for row in rows.chunks_exact_mut(self.q01.len()) {
            for ((value, low), high) in row.iter_mut().zip(&self.q01).zip(&self.q99) {
                *value = change(f64::from(*value), *low, high - low) as f32;
            }
        }
    }
}
