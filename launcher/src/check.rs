//! `lockstep check`: what would fail, found before the queue.

use anyhow::Result;
use lockstep_trainer::{Hardware, Request};

use crate::cli::{Size, Train};
use crate::console::print;

pub fn run(arguments: &Train, size: Size) -> Result<()> {
    let (request, ranks) = (arguments.request()?, arguments.recipe.ranks());
    let findings = if size.nodes.is_some() || size.gpus_per_node.is_some() {
        let mut findings = request.plan(None, size.nodes() * size.ranks_per_node(ranks))?.check()?;
        findings.extend(cuda_for_cluster(&request, size)?);
        findings
    } else {
        let hardware = Hardware::choose(&request.config.resolve()?)?;
        let mut findings = request.plan(Some(hardware), ranks.unwrap_or(hardware.gpus.max(1)))?.check()?;
        findings.push(match hardware.gpus {
            0 => ("libraries", "none are needed on CPUs".into()),
            gpus => ("libraries", format!("those for CUDA are there, with {gpus} GPUs")),
        });
        findings
    };
    findings.into_iter().try_for_each(|(what, finding)| print(format!("ok  {what:<10} {finding}")))
}

/// A login node has no GPU and may lack the libraries, so it can only warn.
pub fn cuda_for_cluster(request: &Request, size: Size) -> Result<Option<(&'static str, String)>> {
    let config = request.config.resolve()?;
    if size.gpus_per_node() == 0 || !cfg!(feature = "cuda") {
        if config.needs_gpu() && !cfg!(feature = "cuda") {
            Hardware::choose(&config)?;
        }
        if size.gpus_per_node() > 0 {
            tracing::warn!("this lockstep was built without `--features cuda`, so it would leave the GPUs idle");
        }
        return Ok(None);
    }
    let found = Hardware { gpus: size.gpus_per_node() }.check_libraries(size.nodes() * size.gpus_per_node());
    let found = found.inspect_err(|problem| tracing::warn!("the nodes must have what this machine lacks: {problem}"));
    Ok(found.ok().map(|()| ("libraries", "those for CUDA are there".into())))
}
