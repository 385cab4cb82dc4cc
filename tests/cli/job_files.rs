//! What `lockstep submit --dry-run` prints. The cluster tests hand it to the real schedulers.

use std::process::Command;

use crate::lab::{LOCKSTEP, Lab, Outcome};

#[test]
fn the_slurm_script_asks_for_32_gpus_and_passes_options_through() {
    let lab = Lab::empty();
    let options = "--partition big --account lab --time 15:00:00 --sbatch --qos=high --image docker://lab/cuda:13";
    let line =
        format!("submit slurm fact_base --data data --run run --dry-run {options} --set recovery.grace_seconds=600");
    let script = lab.ok(&line).says_once(&["no dataset"]).stdout;
    let directives: Vec<_> = script.lines().skip(1).map_while(|line| line.strip_prefix("#SBATCH --")).collect();
    let wanted =
        ["nodes=4", "gpus-per-node=8", "partition=big", "account=lab", "time=15:00:00", "qos=high", "signal=USR1@600"];
    assert!(wanted.iter().all(|directive| directives.contains(directive)), "{directives:?}");
    assert!(script.contains("--container-image=docker://lab/cuda:13"));
    assert_eq!(lab.names(""), ["quick.toml"]);
}

#[test]
fn a_job_that_can_do_without_a_node_asks_its_scheduler_not_to_end_it() {
    let lab = Lab::empty();
    let submit = |flags: &str| lab.run(&format!("submit {flags} fact_base --data data --run run --dry-run"));
    for range in ["--nodes 2:4", "--nodes 2-4", "--sbatch=--nodes=2-4"] {
        let script = submit(&format!("slurm {range}")).exited(0).stdout;
        for part in ["#SBATCH --nodes=2-4\n", "#SBATCH --no-kill\n", "srun --no-kill", "recovery.min_nodes = 2\n"] {
            assert!(script.contains(part), "{part} is not in {script}");
        }
    }
    let manifests = submit("k8s --nodes 1:3").exited(0).stdout;
    assert!(["parallelism: 3", "succeededCount: 1", "min_nodes = 1"].iter().all(|part| manifests.contains(part)));

    let rigid = submit("slurm --nodes 4:4").exited(0).stdout;
    assert!(rigid.contains("srun --kill-on-bad-exit --export") && !rigid.contains("no-kill"));
    submit("k8s --nodes 4:2").failed(2, &["smaller number comes first", "2:4"]);
    ["0:4", "2:", "two", "1:2:3"].iter().for_each(|nodes| submit(&format!("k8s --nodes {nodes}")).failed(2, &["2:4"]));
    submit("slurm --nodes 2 --set recovery.min_nodes=3").failed(2, &["`recovery.min_nodes` is 3", "--nodes"]);
}

#[test]
fn text_that_would_become_a_directive_is_refused() {
    let lab = Lab::empty();
    for option in
        ["--partition=a\n#SBATCH --uid=0", "--account=a b", "--time=$(id)", "--sbatch=--qos=a\nid", "--sbatch=id"]
    {
        let submit = "submit slurm fact_base --data data --run run --dry-run".split(' ');
        lab.spawn(Command::new(LOCKSTEP).args(submit).arg(option)).finish().failed(2, &[&option[..6]]);
    }
}

#[test]
fn no_secret_reaches_a_job_file() {
    let lab = Lab::empty();
    for scheduler in ["slurm", "k8s"] {
        let variables = [("AWS_SECRET_ACCESS_KEY", "hunter2"), ("LOCKSTEP_SECRET", "hunter2")];
        let line = format!("submit {scheduler} fact_base --data data --run run --dry-run");
        assert!(!lab.start_with(&line, &variables).finish().exited(0).stdout.contains("hunter2"));
    }
    let refused = lab.run("submit k8s fact_base --data data --run run --dry-run --env AWS_SECRET_ACCESS_KEY=hunter2");
    assert!(!refused.stderr.contains("hunter2"));
    refused.failed(2, &["lockstep-credentials"]);
}

#[test]
fn jobs_are_told_of_the_users_own_wandb_server_but_not_of_the_key() {
    let lab = Lab::empty();
    let variables = [("WANDB_CONFIG_DIR", "own"), ("WANDB_BASE_URL", ""), ("WANDB_API_KEY", "hunter2")];
    let submit = || lab.start_with("submit k8s fact_base --data data --run run --dry-run", &variables).finish();
    lab.write("own/settings", "[default]\nbase_url = https://wandb.test\napi_key = hunter2\n");
    let manifests = submit().exited(0).stdout;
    assert!(manifests.contains(r#""WANDB_BASE_URL", value: "https://wandb.test""#) && !manifests.contains("hunter2"));
    let script = lab.start_with("submit slurm fact_base --data data --run run --dry-run", &variables).finish();
    let script = script.exited(0).stdout;
    let export = script.lines().find(|line| line.starts_with("export WANDB_BASE_URL=")).unwrap();
    assert!(export.contains("https://wandb.test") && !script.contains("hunter2"));
    lab.write("own/settings", "[default]\nbase_url = https://api.wandb.ai\n");
    assert!(!submit().exited(0).stdout.contains("WANDB_BASE_URL"));
    lab.write("own/settings", "base_url = https://wandb.test\n");
    submit().failed(2, &["own/settings", "line 1"]);
}

#[test]
fn bad_input_is_refused_even_in_a_dry_run() {
    let lab = Lab::empty();
    for scheduler in ["slurm", "k8s"] {
        let line = format!("submit {scheduler} fact_base --data data --run run --dry-run --nodes 5");
        lab.run(&line).failed(2, &["cannot be split over 40 ranks"]);
    }
}

#[test]
fn pods_leave_the_restricted_standard_only_to_lock_memory() {
    let lab = Lab::empty();
    let submit = "submit k8s fact_base --data data --run run --dry-run";
    let (usual, locking) = (lab.ok(submit).stdout, lab.ok(&format!("{submit} --lock-memory")).stdout);
    let only_in = |ours: &str, theirs: &str| -> Vec<String> {
        let own = ours.lines().filter(|line| !theirs.contains(line) && !line.contains('#'));
        own.map(|line| line.trim().into()).collect()
    };
    assert_eq!(only_in(&usual, &locking), ["runAsNonRoot: true", "runAsUser: 10001", "capabilities: {drop: [ALL]}"]);
    assert_eq!(only_in(&locking, &usual), ["runAsUser: 0", "capabilities: {drop: [ALL], add: [IPC_LOCK]}"]);
}

#[test]
fn the_kubernetes_examples_are_what_submit_prints() {
    let lab = Lab::empty();
    lab.copy_in("k8s/examples", "examples");
    assert_eq!(lab.names("examples").len(), 2);
    for name in lab.names("examples") {
        let example = lab.read(&format!("examples/{name}"));
        let (command, manifests) = example.strip_prefix("# lockstep ").unwrap().split_once('\n').unwrap();
        assert_eq!(lab.ok(command).stdout, manifests, "{name}");
    }
}

/// The `#SBATCH` lines of a job with these flags and variables, and the whole outcome.
fn directives(lab: &Lab, flags: &str, variables: &[(&str, &str)]) -> (Vec<String>, Outcome) {
    let line = format!("submit slurm fact_base --data data --run run --dry-run {flags}");
    let outcome = lab.start_with(&line, variables).finish().exited(0);
    (outcome.stdout.lines().filter_map(|line| line.strip_prefix("#SBATCH ")).map(String::from).collect(), outcome)
}

#[test]
fn an_option_for_sbatch_replaces_ours_for_the_same_thing() {
    let lab = Lab::empty();
    for (option, word, lines, ranks) in [
        ("--gres=gpu:h100:4,tmp:9", "--g", &["--gres=gpu:h100:4,tmp:9"][..], 4),
        ("--gres=tmp:9", "--g", &["--gpus-per-node=8", "--gres=tmp:9"], 8),
        ("-Gh100:8", "h100", &["--gpus-per-node=h100:2", "-Gh100:8"], 2),
        ("--ntasks-per-node=1", "ntasks", &["--ntasks-per-node=1"], 8),
        ("--cpus-per-gpu=3", "cpus", &["--cpus-per-gpu=3"], 8),
        ("--mem-per-gpu=9G", "mem", &["--mem-per-gpu=9G"], 8),
        ("--no-requeue", "requeue", &["--no-requeue"], 8),
        ("-t4", "signal", &["--signal=USR1@60"], 8),
    ] {
        let (mut all, outcome) = directives(&lab, &format!("--sbatch={option}"), &[]);
        all.retain(|line| line.contains(word));
        assert_eq!(all, lines, "{option}");
        assert!(outcome.stdout.contains(&format!("--ranks={ranks}")), "{option}");
    }
    for (option, cause) in [("-N5", "40 ranks"), ("--gpus=6", "evenly"), ("--ntasks-per-node=8", "--ranks")] {
        lab.run(&format!("submit slurm fact_base --data data --run run --dry-run --sbatch={option}"))
            .failed(2, &[cause]);
    }
}

#[test]
fn each_of_several_options_on_one_line_replaces_ours() {
    let lab = Lab::empty();
    let line = "submit slurm fact_base --data data --run run --dry-run";
    let options = ["--sbatch=--qos=high  --gres=gpu:4", "--sbatch=--comment='a -N9'"];
    let script = lab.spawn(Command::new(LOCKSTEP).args(line.split(' ')).args(options)).finish().exited(0).stdout;
    assert!(script.contains("#SBATCH --qos=high\n#SBATCH --gres=gpu:4\n#SBATCH --comment='a -N9'\n"), "{script}");
    assert!(script.contains("--ranks=4") && !script.contains("--gpus-per-node"));
}

#[test]
fn memory_is_asked_for_and_only_the_variables_that_lose_are_named() {
    let lab = Lab::empty();
    assert!(directives(&lab, "", &[]).0.contains(&"--mem=131072M".into()));
    let variables = [("SBATCH_MEM_PER_CPU", "9G"), ("SBATCH_ACCOUNT", "lab"), ("SBATCH_TIMELIMIT", "9")];
    let (lines, outcome) = directives(&lab, "--time 60", &variables);
    assert!(lines.iter().all(|line| !line.contains("mem")));
    outcome.says_once(&["unset SBATCH_TIMELIMIT before"]);
}

#[test]
fn files_for_a_container_are_found_from_anywhere() {
    let lab = Lab::empty();
    ["images/cuda.sqsh", "plain", "cache/file"].into_iter().for_each(|name| lab.write(name, ""));
    let script = |flags: &str| directives(&lab, flags, &[]).1.stdout;
    let here = lab.path("").canonicalize().unwrap().display().to_string();
    for name in ["images/cuda.sqsh", "plain"] {
        assert!(script(&format!("--image {name}")).contains(&format!("--container-image={here}/{name} ")));
    }
    let from_registry = script("--image lab/cuda:13 --mount cache:/cache:ro --mount tmpfs:/scratch");
    assert!(from_registry.contains("--container-image=lab/cuda:13 "));
    assert!(from_registry.contains(&format!(",{here}/cache:/cache:ro,tmpfs:/scratch ")));
    lab.run("submit slurm quick.toml --data data --run run --nodes 1 --image gone.sqsh")
        .failed(2, &["no image", "gone.sqsh"]);
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_build_without_cuda_neither_queues_for_gpus_nor_trains_beside_them() {
    let lab = Lab::empty();
    // Without a PATH, no real sbatch could get the job.
    let submit = lab.start_with("submit slurm fact_base --data data --run run", &[("PATH", "/nowhere")]);
    submit.finish().failed(2, &["--features cuda", "--gpus-per-node 0"]);
    let pod = [("JOB_COMPLETION_INDEX", "0"), ("WORLD_SIZE", "1"), ("LOCKSTEP_GPUS", "8")];
    lab.start_with("train fact_tiny --data data --run run", &pod).finish().failed(2, &["--features cuda"]);
    assert_eq!(lab.names(""), ["quick.toml"]);
}

#[test]
fn pods_outlast_the_longest_back_off_of_a_replacement() {
    let lab = Lab::empty();
    let submit = "submit k8s fact_base --data data --run run --dry-run";
    let usual = lab.ok(submit);
    let seconds = usual.stdout.lines().find_map(|line| line.trim().strip_prefix("recovery.join_seconds = "));
    assert!(seconds.unwrap().parse::<u64>().unwrap() >= 2 * 600 && !usual.stderr.contains("hold back"));
    lab.ok(&format!("{submit} --set recovery.join_seconds=600")).says_once(&["hold back a pod's replacement"]);
}

#[test]
fn flags_for_pods_that_cannot_be_meant_are_refused() {
    let lab = Lab::empty();
    for (flag, cure) in [
        ("--resource rdma/ib", "NAME=QUANTITY"),
        ("--resource nvidia.com/gpu=4", "--gpus-per-node"),
        ("--label app.kubernetes.io/instance=x", "--name"),
        ("--toleration pool=a:Never", "NoSchedule"),
        ("--node-selector =a", "KEY=VALUE"),
    ] {
        lab.run(&format!("submit k8s fact_base --data data --run run --dry-run {flag}")).failed(2, &[cure]);
    }
}

#[test]
fn a_site_that_refuses_requests_for_memory_gets_the_job_without_one() {
    let lab = Lab::new();
    let refusal = "echo 'sbatch: error: Memory specification can not be satisfied' >&2; exit 1";
    lab.write(
        "bin/sbatch",
        format!("#!/bin/sh\nif /bin/grep -q '^#SBATCH --mem' \"$2\"; then {refusal}; fi; echo 7\n"),
    );
    lab.call("chmod +x bin/sbatch");
    let submit = |flags: &str| {
        let line = format!("submit slurm quick.toml --data data --run run --nodes 1 --gpus-per-node 0 {flags}");
        lab.start_with(&line, &[("PATH", lab.path("bin").to_str().unwrap())]).finish()
    };
    assert_eq!(submit("").exited(0).says_once(&["trying without --mem"]).stdout, "7\n");
    submit("--sbatch=--mem=1G").failed(2, &["Memory specification"]);
    assert_eq!(lab.names("lockstep-jobs").len(), 1);
}
