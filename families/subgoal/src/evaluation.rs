//! `lockstep eval` of a planner or a controller: each metric on the held-out episodes, beside a trivial baseline.

use std::fmt;

use lockstep_dataset::Progress;
use lockstep_store::{Error, Result, require};
use serde::{Serialize, Serializer};

use crate::metrics::Metric;
use crate::nodes::HasNodes;
use crate::planner::predict;
use crate::planner::swap::swap;
use crate::setup::EvalSetup;
use crate::{controller, planner};

/// All metrics of one checkpoint.
#[derive(Serialize)]
pub struct Scores {
    step: u64,
    averaged: bool,
    episodes: usize,
    #[serde(flatten, serialize_with = "by_key")]
    rows: Vec<Metric>,
}

fn by_key<S: Serializer>(rows: &[Metric], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map(rows.iter().map(|row| (&row.key, row)))
}

/// Scores the model on all held-out episodes. Progress is counted in episodes.
pub fn score(setup: &EvalSetup, progress: Progress) -> Result<Scores> {
    let loaded = &setup.loaded;
    let weights = &loaded.weights;
    let episodes = setup.ids().len();
    let mut of_planner = planner::scores::Accumulator::default();
    let mut of_controller = controller::scores::Accumulator::default();
    for (done, episode) in (0..).zip(setup.episodes(|_| true)) {
        progress(done, episodes as u64);
        let episode = episode?;
        if loaded.is_planner() {
            let planner = loaded.planner()?;
            of_planner.add(episode.nodes(), &predict(&planner, weights, episode.sample(0).text, episode.nodes()));
            swap(&planner, weights, &episode, |text| setup.tokens(text))?.inspect(|swap| of_planner.add_swap(swap));
        } else {
            of_controller.add_errors(&loaded.controller()?, weights, &episode);
            of_controller.add_moves(&loaded.controller()?, weights, &loaded.about.units, &episode);
        }
        lockstep_nn::device::check_launches().map_err(Error::System)?;
    }
    let rows = Vec::from_iter(of_planner.metrics().chain(of_controller.metrics()));
    require!(!rows.is_empty(), "the held-out episodes are all demonstration, so there are no actions to score");
    Ok(Scores { step: loaded.about.source.step, averaged: loaded.about.source.averaged, episodes, rows })
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let average = if self.averaged { " (EMA)" } else { "" };
        writeln!(f, "step {}{average}, on {} held-out episodes", self.step, self.episodes)?;
        write!(f, "{:<32}{:>7}{:>10}{:>10}", "", "of", "value", "baseline")?;
        self.rows.iter().try_for_each(|Metric { key, value, baseline, baseline_is, count }| {
            write!(f, "\n{key:<32}{count:>7}{value:>10.4}{baseline:>10.4}  {baseline_is}")
        })
    }
}
