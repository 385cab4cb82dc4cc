//! `lockstep check`: what would fail, found before the queue.

use anyhow::Result;
use lockstep_run::config::Config;
use lockstep_trainer::hardware::Hardware;
use lockstep_trainer::plan::Request;

use crate::cli::{Size, Train};
use crate::console::print;

/// Why a job that has been given GPUs cannot go on, and the first cure.
pub const WITHOUT_CUDA: &str = "this lockstep was built without `--features cuda`, so it would leave the GPUs idle; \
                                use a build with it, or ask for CPUs with --set device=cpu";

pub fn run(arguments: &Train, size: Size) -> Result<()> {
    let request = arguments.request_for(&arguments.run, &size.settings())?;
    let ranks = arguments.recipe.ranks();
    let findings = if size.nodes.is_some() || size.gpus_per_node.is_some() {
        let config = request.config.resolve()?;
        size.check_min_nodes(&config)?;
        let hardware = cluster_hardware(&config, size.gpus_per_node());
        let mut findings = request.plan(hardware, size.nodes() * size.ranks_per_node(ranks))?.check(size.nodes())?;
        findings.extend(cuda_for_cluster(&request, size)?);
        findings
    } else {
        let hardware = Hardware::choose(&request.config.resolve()?)?;
        request.plan(Some(hardware), ranks.unwrap_or(hardware.gpus.max(1)))?.check(1)?
    };
    findings.into_iter().try_for_each(|(what, finding)| print(format!("ok  {what:<10} {finding}")))
}

/// A cluster's hardware, which is known from here only if the job will run on CPUs.
pub fn cluster_hardware(config: &Config, gpus_per_node: usize) -> Option<Hardware> {
    (gpus_per_node == 0 || !config.may_use_gpu()).then_some(Hardware { gpus: 0 })
}

/// Looks for CUDA's libraries. A login node has no GPU and may lack them, so that is only a warning.
pub fn cuda_for_cluster(request: &Request, size: Size) -> Result<Option<(&'static str, String)>> {
    let config = request.config.resolve()?;
    if size.gpus_per_node() == 0 || !config.may_use_gpu() || !cfg!(feature = "cuda") {
        if config.needs_gpu() && !cfg!(feature = "cuda") {
            Hardware::choose(&config)?;
        }
        if size.gpus_per_node() > 0 && !cfg!(feature = "cuda") {
            let idle = if config.may_use_gpu() { WITHOUT_CUDA } else { "`device` is cpu, so the GPUs would be idle" };
            tracing::warn!("{idle}");
        }
        return Ok(None);
    }
    let found = Hardware { gpus: size.gpus_per_node() }
        .look_for_libraries(config.cuda.fused, size.nodes() * size.gpus_per_node());
    let found = found.inspect_err(|problem| tracing::warn!("the nodes must have what this machine lacks: {problem}"));
    Ok(found.ok().map(|()| ("libraries", "those for CUDA are there".into())))
}
