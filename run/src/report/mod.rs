//! `lockstep report`: one HTML page that needs no other file and no network. Its size does not grow with the steps.

mod sweep;

pub use sweep::sweep_report;

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;

use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_viz::canvas::Colour;
use lockstep_viz::chart::{Axis, Chart, Mark, css};
use lockstep_viz::curve::Curve;
use lockstep_viz::number::shown;
use minijinja::{Environment, Value, context};

use crate::error::{Error, Result};
use crate::ledger::span;
use crate::status::{COMPARISONS_SHOWN, Status};
use crate::success::{Comparison, Success};
use crate::suspect::Suspect;
use crate::{Run, number, require, step_of, video_key};

/// One for each run, as `0xRRGGBB`.
const COLOURS: [u32; MAX_RUNS] =
    [0x2b6cb0, 0xe07b00, 0x2f9461, 0x9656c9, 0xd1477a, 0x12a3b4, 0x96703f, 0x9aa317, 0x6b7684, 0x5d5fef];
const MAX_RUNS: usize = 10;
/// The most videos of all runs together. Each run has at least its last.
const VIDEOS: usize = 6;
const SKIPS_LISTED: usize = 50;
const SECTIONS: [(&str, &str); 4] =
    [("Success", "sim/"), ("Training", "train/"), ("Evaluation", "eval/"), ("Speed", "perf/")];
const NOT_CHARTED: [&str; 3] = ["step", "train/skipped", "perf/timestamp"];

/// What a run has logged.
#[derive(Default)]
struct History {
    /// In the order in which the keys came.
    curves: Vec<(String, Curve)>,
    skipped: Vec<u64>,
    /// The details of the first few skipped steps.
    skips: Vec<Value>,
}

/// The page that overlays these runs.
pub fn report(runs: &[Run]) -> Result<String> {
    require!((1..=MAX_RUNS).contains(&runs.len()), "a report shows 1 to {MAX_RUNS} runs, not {}", runs.len());
    let statuses = runs.iter().map(Run::status).collect::<Result<Vec<_>>>()?;
    let first = statuses.iter().map(|status| status.origin.as_ref().map_or(0, |origin| origin.step)).min().unwrap_or(0);
    let last = statuses.iter().map(|status| status.step).max().unwrap_or(0).max(first);
    let histories = runs.iter().zip(&statuses).map(|(run, status)| History::read(run, status, first, last));
    let histories = histories.collect::<Result<Vec<_>>>()?;

    let names = names(runs);
    let mut shown_runs = Vec::new();
    for (at, (run, status)) in runs.iter().zip(&statuses).enumerate() {
        shown_runs.push(context! {
            name => names[at], colour => css(colour(at)), status, facts => status.facts(),
            ledger => ledger(status), wall_time => span(status.seconds.total()),
            skipped => histories[at].skipped.len(), skips => histories[at].skips,
            changes => run.description.changes.iter().map(|c| (c.after_step, c.what.join(", "))).collect::<Vec<_>>(),
            videos => videos(run, (VIDEOS / runs.len()).max(1))?,
            successes => successes(status), rollouts => rollouts(run, status)?,
        });
    }
    let steps = Axis::new(first as f64, last.max(first + 1) as f64).round_ticks(1.0);
    let sections = SECTIONS.map(|(heading, prefix)| {
        let charts = charted(&histories, prefix).map(|key| chart(key, &steps, &histories, &statuses));
        let has_nodes =
            prefix == "perf/" && statuses.iter().flat_map(|status| &status.node_history).any(|at| at.nodes > 1);
        (heading, Vec::from_iter(has_nodes.then(|| nodes_chart(&steps, &statuses)).into_iter().chain(charts)))
    });
    render(context! {
        runs => shown_runs, legend => shown_runs, title => names.join(" · "), sections, config => config(runs),
    })
}

fn render(values: Value) -> Result<String> {
    // The name's ending makes the engine escape every value.
    let page = Environment::new().render_named_str("page.html", include_str!("page.html"), values);
    page.map_err(|error| Error::Failed(format!("cannot make the report: {error}")))
}

impl History {
    fn read(run: &Run, status: &Status, first: u64, last: u64) -> Result<History> {
        let mut history = History::default();
        for row in run.rows(0)? {
            let row = row?;
            let step = step_of(&row);
            if step > last {
                break;
            }
            for (key, value) in row.iter().filter(|(key, _)| !NOT_CHARTED.contains(&key.as_str())) {
                value.as_f64().into_iter().for_each(|value| history.curve(key, last - first).add(step, value));
            }
            if number(&row, "train/skipped") == Some(1.0) {
                history.skipped.push(step);
                if history.skips.len() < SKIPS_LISTED {
                    let [loss, norm] = ["train/loss", "train/grad_norm"].map(|key| shown(number(&row, key)));
                    let suspects: Vec<_> = Suspect::recorded(&row).iter().take(3).map(Suspect::to_string).collect();
                    history.skips.push(context! { step, loss, norm, suspects });
                }
            }
        }
        for comparison in Comparison::all(&status.success).iter().take(COMPARISONS_SHOWN) {
            let curve = history.curve(&comparison.last().metric("success_rate"), last - first);
            comparison.results().iter().for_each(|result| curve.add(result.step, result.rate.success_rate));
        }
        Ok(history)
    }

    fn curve(&mut self, key: &str, steps: u64) -> &mut Curve {
        let place = self.curves.iter().position(|(own, _)| own == key).unwrap_or_else(|| {
            self.curves.push((key.into(), Curve::new(steps)));
            self.curves.len() - 1
        });
        &mut self.curves[place].1
    }
}

/// The runs' names: the last parts of their URLs if those differ, or else the whole.
fn names(runs: &[Run]) -> Vec<String> {
    let are_distinct = runs.iter().map(Run::name).collect::<BTreeSet<_>>().len() == runs.len();
    runs.iter().map(if are_distinct { Run::name } else { Run::url }).collect()
}

/// Beyond the chosen colours, which only a sweep needs, each hue is a golden angle from the last.
fn colour(line: usize) -> Colour {
    const GOLDEN_ANGLE: f64 = 2.4;
    let channel = |third: f64| (135.0 + 90.0 * (line as f64 * GOLDEN_ANGLE + third * TAU / 3.0).cos()) as u8;
    match COLOURS.get(line).map(|chosen| chosen.to_be_bytes()) {
        Some([_, red, green, blue]) => Colour(red, green, blue),
        None => Colour(channel(0.0), channel(1.0), channel(2.0)),
    }
}

/// The keys that get a chart. A loss term that a model lacks is always 0, and gets none.
fn charted<'a>(histories: &'a [History], prefix: &str) -> impl Iterator<Item = &'a String> {
    let mut seen = BTreeSet::new();
    let moving = histories.iter().flat_map(|history| &history.curves).filter(|(_, curve)| curve.range() != (0.0, 0.0));
    moving.map(|(key, _)| key).filter(move |key| key.starts_with(prefix) && seen.insert(*key))
}

/// One metric of all runs, with their restarts and skipped steps.
fn chart(key: &str, steps: &Axis, histories: &[History], statuses: &[Status]) -> Value {
    let found = histories.iter().map(|history| history.curves.iter().find(|(own, _)| own == key));
    let curves = Vec::from_iter(found.enumerate().filter_map(|(run, found)| Some((run, &found?.1))));
    let ranges = curves.iter().map(|(_, curve)| curve.range());
    let (low, high) = ranges.fold((f64::MAX, f64::MIN), |all, own| (all.0.min(own.0), all.1.max(own.1)));
    let values = Axis::around(low, high, !key.contains("/lr") && !key.starts_with("sim/")).round_ticks(0.0);
    // It is shown at about half this size.
    let mut chart = Chart::new(&format!("{key} by step"), (800, 400), steps.clone(), values);
    chart.text_size = 22;
    curves.iter().for_each(|(run, curve)| curve.plot(&mut chart, colour(*run)));
    for (run, (history, status)) in histories.iter().zip(statuses).enumerate() {
        // Of the marks that would overlap, only the first is kept.
        let place = |step: u64| chart.place((step as f64, low)).0 / 8;
        let restarts = BTreeMap::from_iter(status.restart_causes.iter().rev().map(|one| (place(one.step), one)));
        let skips = BTreeMap::from_iter(history.skipped.iter().rev().map(|&step| (place(step), step)));
        for restart in restarts.into_values() {
            let line = chart.add_upright(Mark::Dashes, colour(run), restart.step as f64);
            line.class = "restart";
            line.tooltip = format!("after step {}: {}", restart.step, restart.cause);
        }
        for step in skips.into_values() {
            let flag = chart.add(Mark::Flags, colour(run), [(step as f64, f64::INFINITY)]);
            flag.class = "skip";
            flag.tooltip = format!("step {step} was skipped");
        }
    }
    context! { key, is_logarithmic => chart.y.is_logarithmic, svg => chart.svg() }
}

/// How many nodes took each step.
fn nodes_chart(steps: &Axis, statuses: &[Status]) -> Value {
    let most = statuses.iter().flat_map(|status| &status.node_history).map(|at| at.nodes).max().unwrap_or(1);
    let nodes = Axis::new(0.0, most as f64 + 0.5).round_ticks(1.0);
    let mut chart = Chart::new("nodes by step", (800, 400), steps.clone(), nodes);
    chart.text_size = 22;
    for (run, status) in statuses.iter().enumerate() {
        // Steps that were taken again count for the later nodes.
        let (mut corners, mut end) = (Vec::new(), status.step);
        for at in status.node_history.iter().rev() {
            if at.after_step < end {
                corners.extend([(end, at.nodes), (at.after_step, at.nodes)]);
                end = at.after_step;
            }
        }
        let points = corners.iter().rev().map(|&(step, nodes)| (step as f64, nodes as f64));
        let readings = corners.iter().rev().map(|(step, nodes)| format!("step {step}: {nodes}"));
        chart.add(Mark::Line(3), colour(run), points).readings = readings.collect();
    }
    context! { key => "nodes", is_logarithmic => false, svg => chart.svg() }
}

fn ledger(status: &Status) -> Vec<Value> {
    let total = status.seconds.total().max(f64::MIN_POSITIVE);
    let entry = |(name, seconds)| context! { name, time => span(seconds), percent => format!("{:.1}", 100.0 * seconds / total) };
    status.seconds.entries().map(entry).into()
}

/// Some of a run's videos in Base64, each with its step. They are spread evenly up to the last.
fn videos(run: &Run, most: usize) -> Result<Vec<(u64, String)>> {
    let steps = run.videos()?;
    let mut videos = Vec::new();
    let count = most.min(steps.len());
    for step in (1..=count).map(|index| steps[index * steps.len() / count - 1]) {
        videos.extend(run.store.get(&video_key(step))?.map(|video| (step, BASE64_STANDARD.encode(video))));
    }
    Ok(videos)
}

/// The highest and the last result under each set of conditions.
fn successes(status: &Status) -> Vec<Value> {
    let row = |result: &Success| {
        let tasks = result.tasks.iter().filter(|_| result.tasks.len() > 1);
        context! {
            label => result.label(), description => result.description, step => result.step,
            rate => result.rate.to_string(), tasks => Vec::from_iter(tasks.map(|(task, rate)| (task, rate.to_string()))),
        }
    };
    let mut rows = Vec::new();
    for comparison in Comparison::all(&status.success).iter().take(COMPARISONS_SHOWN) {
        rows.push(row(comparison.highest()));
        if comparison.last().step != comparison.highest().step {
            rows.push(row(comparison.last()));
        }
    }
    rows
}

/// The video of the first comparison's highest result that has one: its caption, and itself in Base64.
fn rollouts(run: &Run, status: &Status) -> Result<Option<(String, String)>> {
    for comparison in Comparison::all(&status.success).iter().take(COMPARISONS_SHOWN) {
        let result = comparison.highest();
        if let Some(video) = run.store.get(&result.video_key())? {
            return Ok(Some((format!("step {} in {}", result.step, result.name), BASE64_STANDARD.encode(video))));
        }
    }
    Ok(None)
}

fn config(runs: &[Run]) -> Vec<Value> {
    let configs: Vec<_> = runs.iter().map(|run| run.description.config.by_key()).collect();
    let row = |key: &String| {
        let values: Vec<String> =
            configs.iter().map(|config| config.get(key).map_or(String::new(), ToString::to_string)).collect();
        context! { key, differs => values.iter().any(|value| *value != values[0]), values }
    };
    BTreeSet::from_iter(configs.iter().flat_map(|config| config.keys())).into_iter().map(row).collect()
}
