//! `lockstep submit`: a job file from a template, checked and handed to the scheduler.

mod call;
mod container;
mod directives;
mod grid;
mod k8s;
mod pods;
mod slurm;
mod sweep;

use anyhow::{Context, Result};
use lockstep_run::checkpoint::sha256;
use lockstep_run::config::Config;
use lockstep_run::sweep::Member;
use lockstep_trainer::plan::Request;
use lockstep_trainer::plan::init::Init;
use minijinja::{Environment, UndefinedBehavior, Value};

use crate::check::cluster_hardware;
use crate::cli::{Scheduler, Size, Submit};
use crate::console::print;
use crate::exit::require;
use grid::Combination;

/// The least of a node's own memory that a job asks for.
const MEMORY_GIB_PER_GPU: usize = 16;
/// With a suffix and a pod's index, a name must fit a DNS label of 63 characters.
const MAX_NAME: usize = 40;

pub fn run(scheduler: Scheduler) -> Result<()> {
    match scheduler {
        Scheduler::Slurm(arguments) => slurm::submit(&arguments),
        Scheduler::K8s(arguments) => k8s::submit(&arguments),
    }
}

/// What both schedulers are asked to run.
struct Job {
    request: Request,
    config: Config,
    /// The same for the same run.
    name: String,
    nodes: usize,
    /// With how few it may start, if it was given a range.
    fewest_nodes: Option<usize>,
    gpus_per_node: usize,
    ranks_per_node: usize,
    sweep: Option<InSweep>,
    /// Why a sweep does not start it.
    left_out: Option<&'static str>,
}

/// A job's place in a sweep.
struct InSweep {
    /// The sweep's URL.
    url: String,
    member: Member,
}

/// Gives the URL by which the nodes find a dataset or a run.
type Locate = fn(&str) -> Result<String>;

impl Job {
    /// The one job of a command, or those of its sweep.
    fn all(arguments: &Submit, size: Size, locate: Locate) -> Result<Vec<Job>> {
        if arguments.sweep.is_empty() {
            let request = arguments.train.request_for(&arguments.train.run, &size.settings())?;
            return Ok(vec![Job::new(arguments, request, size, locate)?]);
        }
        require!(!arguments.train.run.is_empty(), "--run is empty; give the sweep a folder or a bucket");
        let url = locate(&arguments.train.run)?;
        let job = |combination: Combination| {
            let name = combination.member.name();
            Job::in_sweep(arguments, &url, combination, size, locate).with_context(|| format!("in the run {name}"))
        };
        grid::combinations(&arguments.sweep)?.into_iter().map(job).collect()
    }

    fn new(arguments: &Submit, request: Request, size: Size, locate: Locate) -> Result<Job> {
        let request = located(request, locate)?;
        let config = request.config.resolve()?;
        let ranks_per_node = size.ranks_per_node(arguments.train.recipe.ranks());
        config.check_ranks(size.nodes().saturating_mul(ranks_per_node))?;
        size.check_min_nodes(&config)?;
        let lacks_gpus = config.needs_gpu() && size.gpus_per_node() == 0;
        require!(!lacks_gpus, "`device` is cuda, but --gpus-per-node is 0; change one of them");
        Ok(Job {
            name: name_for(arguments.name.as_deref(), &request.run),
            request,
            config,
            nodes: size.nodes(),
            fewest_nodes: size.fewest_nodes(),
            gpus_per_node: size.gpus_per_node(),
            ranks_per_node,
            sweep: None,
            left_out: None,
        })
    }

    fn in_sweep(arguments: &Submit, url: &str, combination: Combination, size: Size, locate: Locate) -> Result<Job> {
        let Combination { member, mut settings } = combination;
        settings.extend(size.settings());
        let run = member.url(url);
        let mut request = arguments.train.request_for(&run, &settings)?;
        let wandb = request.config.resolve()?.wandb;
        require!(
            wandb.id.is_empty() || member.values.contains_key("wandb.id"),
            "all runs would log to the one W&B run {}; unset WANDB_RUN_ID and `wandb.id`",
            wandb.id
        );
        if !wandb.project.is_empty() && wandb.group.is_empty() {
            settings.push(format!("wandb.group={}", serde_json::Value::from(last_part(url))));
            request = arguments.train.request_for(&run, &settings)?;
        }
        let sweep_name = name_for(Some(arguments.name.as_deref().unwrap_or(last_part(url))), url);
        let name = format!("{sweep_name}{}", name_ending(&run));
        Ok(Job {
            name,
            sweep: Some(InSweep { url: url.into(), member }),
            ..Job::new(arguments, request, size, locate)?
        })
    }

    /// Whether it goes on after it has lost a node.
    fn is_elastic(&self) -> bool {
        self.config.recovery.fewest_of(self.nodes) < self.nodes
    }

    fn uses_gpus(&self) -> bool {
        self.gpus_per_node > 0 && self.config.may_use_gpu()
    }

    /// The URLs of the datasets and the runs. A sweep's stands for that of its run.
    fn urls(&self) -> impl Iterator<Item = &str> {
        let init = self.request.init.as_ref().map(|init| &init.source);
        let parent = self.request.from.as_ref().or(init).map(|point| &point.run);
        let own = self.sweep.as_ref().map_or(&self.request.run, |sweep| &sweep.url);
        self.request.data.urls.iter().chain([own]).chain(parent).map(String::as_str)
    }

    /// The flags of `lockstep train` after the config.
    fn flags(&self) -> Vec<String> {
        let Request { data, run, from, init, stop_at, accept_changes, .. } = &self.request;
        let mut flags = data.flags();
        flags.extend([format!("--run={run}"), format!("--ranks={}", self.ranks_per_node)]);
        flags.extend(from.iter().map(|from| format!("--from={from}")));
        flags.extend(init.iter().flat_map(Init::flags));
        flags.extend(stop_at.map(|step| format!("--stop-at={step}")));
        if *accept_changes {
            flags.push("--accept-changes".into());
        }
        flags.extend(self.sweep.iter().map(|sweep| format!("--swept={}", serde_json::json!(sweep.member))));
        flags
    }

    /// Returns the host memory that a rank needs, if that could be estimated.
    ///
    /// A job that is only printed may be meant for another machine, so what this one lacks is a warning. One that is
    /// left out must still have the command's recipe, or else its sweep would compare unlike runs.
    fn check(&self, dry_run: bool) -> Result<Option<usize>> {
        let hardware = cluster_hardware(&self.config, self.gpus_per_node);
        let checked = self.request.plan(hardware, self.nodes * self.ranks_per_node).and_then(|plan| {
            let findings = if self.left_out.is_none() { plan.check(self.nodes)? } else { Vec::new() };
            // Of a sweep's many jobs, one line each is enough.
            for (what, finding) in findings.iter().filter(|(what, _)| self.sweep.is_none() || *what == "run") {
                tracing::info!("{what}: {finding}");
            }
            Ok(plan.host_bytes(self.nodes, self.uses_gpus()))
        });
        match (checked, &self.sweep) {
            (Ok(bytes), _) => return Ok(Some(bytes)),
            (Err(problem), _) if dry_run => tracing::warn!("{problem}"),
            (Err(problem), None) => return Err(problem.into()),
            (Err(problem), Some(sweep)) => return Err(problem).context(format!("in the run {}", sweep.member.name())),
        }
        Ok(None)
    }

    /// Prints what the scheduler calls the job, and in a sweep its run.
    fn announce(&self, id: &str) -> Result<()> {
        if self.sweep.is_some() { print(format!("{id} {}", self.request.run)) } else { print(id) }
    }
}

fn located(mut request: Request, locate: Locate) -> Result<Request> {
    let sources = request.from.iter_mut().chain(request.init.iter_mut().map(|init| &mut init.source));
    for url in request.data.urls.iter_mut().chain(sources.map(|source| &mut source.run)).chain([&mut request.run]) {
        *url = locate(url)?;
    }
    Ok(request)
}

/// How the name of a sweep's job ends. It is long enough to tell the job from those of all other runs.
fn name_ending(run: &str) -> String {
    format!("-{}", &sha256(run.as_bytes())[..10])
}

fn last_part(url: &str) -> &str {
    url.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// A path from the root. A URL stays as it is.
fn absolute(url: &str) -> Result<String> {
    if url.contains("://") || url.is_empty() {
        return Ok(url.into());
    }
    Ok(std::path::absolute(url)?.display().to_string())
}

/// Lower-case letters, digits and dashes, which mean nothing special to any scheduler.
fn name_for(given: Option<&str>, run: &str) -> String {
    let text = given.unwrap_or(last_part(run)).to_ascii_lowercase();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-");
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        name.insert_str(0, "run-");
    }
    name.truncate(MAX_NAME);
    let name = name.trim_end_matches('-');
    if given.is_some() { name.into() } else { format!("{name}-{:06x}", crc32fast::hash(run.as_bytes()) >> 8) }
}

/// The template calls `quote` on every value that is not a number or a checked name.
fn render(template: &str, quote: fn(&str) -> String, values: Value) -> Result<String> {
    let mut engine = Environment::new();
    engine.set_trim_blocks(true);
    engine.set_lstrip_blocks(true);
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.add_filter("quote", move |text: String| quote(&text));
    Ok(engine.render_str(template, values)?)
}

#[cfg(test)]
mod tests {
    use super::name_for;

    #[test]
    fn names_fit_a_dns_label_and_tell_runs_apart() {
        assert_eq!(name_for(Some("My Run_2"), "s3://b/x"), "my-run-2");
        assert_eq!(name_for(Some("42"), "s3://b/x"), "run-42");
        assert_eq!(name_for(Some("é"), "s3://b/x"), "run");
        assert!(name_for(None, "s3://b/Fold_Towel/").starts_with("fold-towel-"));
        assert_ne!(name_for(None, "s3://a/run"), name_for(None, "s3://b/run"));
        assert_eq!(name_for(None, &"x".repeat(300)).len(), 47);
    }
}
