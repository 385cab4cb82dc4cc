//! `lockstep submit slurm`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use lockstep_collective::Secret;
use minijinja::context;
use shell_quote::Bash;

use super::call::call;
use super::container::Container;
use super::directives::Directives;
use super::sweep::{self, Known};
use super::{Job, MEMORY_GIB_PER_GPU, absolute, render};
use crate::check::{WITHOUT_CUDA, cuda_for_cluster};
use crate::cli::Slurm;
use crate::console::print;
use crate::exit::{bad_input, require};

const TEMPLATE: &str = include_str!("../../../slurm/job.sh.j2");
const JOBS_FOLDER: &str = "lockstep-jobs";
/// Slurm's programs bound their own requests, and `sbatch --wait` takes as long as the job.
const NO_LIMIT: Duration = Duration::MAX;
/// The beginnings of the variables that say how to reach Slurm, and not which job this is.
const CLIENT_VARIABLES: [&str; 6] =
    ["SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_SACK", "SLURM_MPI_TYPE", "SLURM_HINT"];

/// What the jobs of one command share.
struct Submitter<'a> {
    arguments: &'a Slurm,
    directives: Directives,
    container: Option<Container>,
    program: PathBuf,
}

/// A job's script, with the folder that it runs from.
struct Script {
    folder: String,
    directives: Vec<String>,
    text: String,
}

pub fn submit(arguments: &Slurm) -> Result<()> {
    let dry_run = arguments.submit.dry_run;
    let directives = Directives::new(arguments, variables())?;
    let size = directives.size(arguments.submit.size)?;
    let container = Container::new(arguments)?;
    let submitter = Submitter { arguments, directives, container, program: std::env::current_exe()? };
    let mut jobs = Job::all(&arguments.submit, size, absolute)?;
    // The job runs a copy of this program. A script that is only printed may be given another.
    let would_idle_gpus = !cfg!(feature = "cuda") && jobs.iter().any(Job::uses_gpus);
    require!(dry_run || !would_idle_gpus, "{WITHOUT_CUDA}, or give --gpus-per-node 0");
    if !dry_run {
        sweep::leave_out_done(&mut jobs, true, || submitter.queue())?;
        sweep::check_unlisted(&arguments.submit.train, &jobs, absolute)?;
    }

    let mut checked = Vec::new();
    for job in &jobs {
        let memory_mib = memory_mib(job, job.check(dry_run)?);
        if job.left_out.is_none() {
            checked.push((job, memory_mib, submitter.script(job, memory_mib)?));
        }
    }
    cuda_for_cluster(&jobs[0].request, size)?;
    if dry_run {
        let overriding = submitter.directives.overriding_variables(&checked[0].2.directives).join(", ");
        if !overriding.is_empty() {
            tracing::warn!("unset {overriding} before you call sbatch, which prefers variables to a script's lines");
        }
        return checked.iter().try_for_each(|(_, _, script)| print(&script.text));
    }

    sweep::record(&jobs, true)?;
    let mut copy = None;
    for (job, memory_mib, script) in checked {
        let (id, folder) = match submitter.hand_over(&script, copy.as_deref()) {
            // Some sites do not count memory, or set it themselves.
            Err(refusal) if memory_mib.is_some() && submitter.is_about_our_memory(&refusal) => {
                tracing::warn!("{refusal}; trying without --mem, which leaves the job the site's default");
                let script = submitter.script(job, None)?;
                (submitter.hand_over(&script, copy.as_deref())?, script.folder)
            }
            answer => (answer?, script.folder),
        };
        tracing::info!("submitted job {id}; its log is lockstep-{id}.log, and its script is in {folder}");
        job.announce(&id)?;
        copy = Some(Path::new(&folder).join("lockstep"));
    }
    Ok(())
}

/// What to ask for on each node. `rank_bytes` is the estimate for one rank, if the job could be checked.
fn memory_mib(job: &Job, rank_bytes: Option<usize>) -> Option<usize> {
    let estimate = rank_bytes.map(|bytes| (bytes >> 20) * job.ranks_per_node);
    estimate.max(job.uses_gpus().then_some((MEMORY_GIB_PER_GPU << 10) * job.gpus_per_node))
}

impl Submitter<'_> {
    fn script(&self, job: &Job, memory_mib: Option<usize>) -> Result<Script> {
        let folder = absolute(&format!("{JOBS_FOLDER}/{}-{}", job.name, &Secret::generate()[..6]))?;
        let cpus = self.arguments.submit.cpus_per_node(job.ranks_per_node);
        let directives = self.directives.lines(job, cpus, memory_mib);
        let places: Vec<&str> =
            [&*folder].into_iter().chain(job.urls()).filter(|place| place.starts_with('/')).collect();
        let container = self.container.as_ref().map(|container| container.arguments(&places, job.gpus_per_node > 0));
        let values = context! {
            directives, folder,
            is_elastic => job.is_elastic(),
            sets_tasks => self.directives.leaves_tasks_to_srun(job),
            gpus_per_node => job.gpus_per_node,
            program => self.program.display().to_string(),
            container => container.transpose()?.unwrap_or_default(),
            local_run => (self.container.is_some() && job.request.run.starts_with('/')).then_some(&job.request.run),
            config => job.request.config.flattened(),
            flags => job.flags(),
            wandb => lockstep_run::wandb::job_variables()?,
        };
        Ok(Script { text: render(TEMPLATE, quote, values)?, folder, directives })
    }

    /// Fills the job's folder, and returns the id that sbatch gives it. `copy` is an earlier job's copy of the program.
    fn hand_over(&self, script: &Script, copy: Option<&Path>) -> Result<String> {
        let Script { folder, directives, text } = script;
        let in_folder = |name: &str| Path::new(folder).join(name);
        let place_program = || match copy.map(|copy| std::fs::hard_link(copy, in_folder("lockstep"))) {
            Some(Ok(())) => Ok(()),
            _ => std::fs::copy(&self.program, in_folder("lockstep")).map(drop),
        };
        let written = std::fs::create_dir_all(folder)
            .and_then(|()| place_program())
            .and_then(|()| std::fs::write(in_folder("job.sh"), format!("{text}\n")));

        let mut sbatch = Command::new("sbatch");
        sbatch.arg("--parsable").arg(in_folder("job.sh"));
        for name in self.directives.overriding_variables(directives).into_iter().map(String::from).chain(of_outer_job())
        {
            sbatch.env_remove(name);
        }
        let cure = "submit from a folder that you and the nodes can write";
        let submitted = written
            .map_err(|error| bad_input!("cannot write {folder}: {error}; {cure}"))
            .and_then(|()| call(&mut sbatch, "", NO_LIMIT));
        let answer = submitted.inspect_err(|_| drop(std::fs::remove_dir_all(folder)))?;
        Ok(answer.split(';').next().context("sbatch printed nothing")?.into())
    }

    fn is_about_our_memory(&self, refusal: &anyhow::Error) -> bool {
        let text = refusal.to_string().to_lowercase();
        self.directives.value("mem").is_none() && (text.contains("memory") || text.contains("--mem"))
    }

    /// The jobs that wait or run, whoever submitted them.
    fn queue(&self) -> Result<Known> {
        let mut squeue = Command::new("squeue");
        squeue.args(["--noheader", "--all", "--format=%j"]);
        squeue.args(self.directives.value("clusters").map(|clusters| format!("--clusters={clusters}")));
        // They would hide jobs, or show those that have ended.
        for (name, _) in variables().filter(|(name, _)| name.starts_with("SQUEUE_")) {
            squeue.env_remove(name);
        }
        let alive = call(&mut squeue, "", NO_LIMIT)?.lines().map(|name| name.trim().into()).collect();
        Ok(Known { alive, complete: Vec::new() })
    }
}

fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()))
}

/// The variables of the allocation in which this runs, if any. The new job's srun would take them for its own.
fn of_outer_job() -> impl Iterator<Item = String> {
    let is_in_job = std::env::var_os("SLURM_JOB_ID").is_some();
    let is_of_job =
        |name: &str| name.starts_with("SLURM_") && !CLIENT_VARIABLES.iter().any(|own| name.starts_with(own));
    variables().map(|(name, _)| name).filter(move |name| is_in_job && is_of_job(name))
}

fn quote(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:=/".contains(c));
    if is_plain { text.into() } else { String::from_utf8_lossy(&Bash::quote_vec(text)).into() }
}
