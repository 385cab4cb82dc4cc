//! From a recording's rows to steps at 20 Hz. A step takes the latest row at or before it.

use crate::episode::MAX_FRAMES;
use crate::error::require;
use crate::{Error, RATE_HZ, Result};

/// Timestamps this close to `row / fps` are that, rounded.
const ROUNDING_SECONDS: f64 = 1e-3;
/// A step between timestamps of more than this many frames is a gap.
const GAP_FRAMES: f64 = 1.9;
const MOST_SECONDS: f64 = MAX_FRAMES as f64 / RATE_HZ as f64;

pub struct Clock {
    /// The row of each step.
    pub grid: Vec<usize>,
    /// Why rows may be missing, as a clause about the rows.
    pub holes: Option<&'static str>,
    pub warnings: Vec<String>,
}

pub fn check_duration(key: &str, rows: usize, seconds: f64) -> Result<()> {
    let (minutes, most) = (seconds / 60.0, MOST_SECONDS / 60.0);
    require!(
        seconds <= MOST_SECONDS,
        "{key} has {rows} rows over {minutes:.1} minutes, and an episode may last at most {most} minutes; split it"
    );
    Ok(())
}

impl Clock {
    pub fn new(key: &str, rows: usize, fps: f64, timestamps: Option<Vec<f64>>) -> Result<Clock> {
        let Some(times) = timestamps else { return Ok(Clock::even(rows, fps, None)) };
        let steps: Vec<f64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        if let Some(row) = steps.iter().position(|step| !(0.0..f64::INFINITY).contains(step)) {
            let (from, to) = (times[row], times[row + 1]);
            return Err(Error::Invalid(format!(
                "in {key}, time goes from {from:.3} to {to:.3} s after row {row}; correct it"
            )));
        }
        let late = (times[0] * fps >= 0.5).then_some("whose timestamps do not start at 0");
        let elapsed: Vec<f64> = times.iter().map(|time| time - times[0]).collect();
        if (1..rows).all(|row| (elapsed[row] - row as f64 / fps).abs() <= ROUNDING_SECONDS) {
            return Ok(Clock { holes: late, ..Clock::even(rows, fps, None) });
        }
        let usual = *steps.clone().select_nth_unstable_by(steps.len() / 2, f64::total_cmp).1;
        if !(0.25..=4.0).contains(&(usual * fps)) {
            let warning = format!("its timestamps are {usual:.3} apart, so not seconds at {fps} fps, and are ignored");
            return Ok(Clock::even(rows, fps, Some(warning)));
        }

        let (took, nominal) = (elapsed[rows - 1], (rows - 1) as f64 / fps);
        check_duration(key, rows, took + 1.0 / fps)?;
        // A row that float32 has rounded to just after a step still counts as at it.
        let moments =
            (0..=u32::MAX).map(|step| f64::from(step) / f64::from(RATE_HZ)).map(|at| at * (1.0 + 1e-7) + 1e-7);
        let moments = moments.take_while(|&at| at < took + 1.0 / fps);
        let grid = moments.map(|at| elapsed.partition_point(|&time| time <= at) - 1).collect();

        let gaps: Vec<usize> = (0..steps.len()).filter(|&row| steps[row] * fps > GAP_FRAMES).collect();
        let mut warnings = Vec::new();
        if let Some(&row) = gaps.iter().max_by(|&&a, &&b| steps[a].total_cmp(&steps[b])) {
            let (count, longest) = (gaps.len(), steps[row]);
            warnings.push(format!(
                "gaps in time: {count}, the longest of {longest:.3} s after row {row}; the row before a gap is held"
            ));
        }
        if (took - nominal).abs() > (2.0 / fps).max(0.01 * nominal) {
            warnings.push(format!(
                "drift in time: its timestamps span {took:.2} s, not the {nominal:.2} s of {fps} fps, and are followed"
            ));
        }
        Ok(Clock { grid, holes: gaps.first().map(|_| "whose timestamps have gaps").or(late), warnings })
    }

    /// Exact for a whole fps, as the division comes last.
    fn even(rows: usize, fps: f64, warning: Option<String>) -> Clock {
        let row_of = |step: u32| (f64::from(step) * fps / f64::from(RATE_HZ)) as usize;
        let grid = (0..=u32::MAX).map(row_of).take_while(|&row| row < rows).collect();
        Clock { grid, holes: None, warnings: Vec::from_iter(warning) }
    }
}
