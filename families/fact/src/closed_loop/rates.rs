//! What `lockstep eval --closed-loop` shows.

use std::fmt;

use lockstep_policy::success::Rate;
use serde::Serialize;

/// The success rates of a policy, beside that of the demonstrator.
#[derive(Serialize)]
pub struct Rates {
    /// The checkpoint's step.
    pub step: u64,
    /// Whether the weights are the EMA.
    pub averaged: bool,
    /// The number of scenes played.
    pub scenes: u64,
    /// The rate with both stages. `None` for a policy without a force stage.
    pub with_touch: Option<Rate>,
    /// The rate with the coarse stage alone.
    pub without_touch: Rate,
    /// The rate of the script that made the data.
    pub demonstrator: Rate,
    /// The path of the video.
    pub video: String,
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let average = if self.averaged { " (EMA)" } else { "" };
        writeln!(f, "step {}{average}, on {} unseen scenes", self.step, self.scenes)?;
        writeln!(f, "{:<14}{:>9}{:>17}{:>9}{:>13}", "", "success", "95 % interval", "dropped", "out of time")?;
        let rows = [
            ("with_touch", self.with_touch.as_ref()),
            ("without_touch", Some(&self.without_touch)),
            ("demonstrator", Some(&self.demonstrator)),
        ];
        for (name, rate) in rows.into_iter().filter_map(|(name, rate)| Some((name, rate?))) {
            let [success, low, high] = [rate.success_rate, rate.interval[0], rate.interval[1]].map(|x| 100.0 * x);
            let interval = format!("{low:.1} to {high:.1} %");
            writeln!(f, "{name:<14}{success:>7.1} %{interval:>17}{:>9}{:>13}", rate.dropped, rate.out_of_time)?;
        }
        write!(f, "video: {}", self.video)
    }
}
