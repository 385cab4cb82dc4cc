//! `lockstep bench`, and what training says of its own speed. Nothing here depends on how fast the machine is.

use serde_json::Value;

use crate::lab::Lab;

fn number(figures: &Value, key: &str) -> f64 {
    figures[key].as_f64().unwrap_or_else(|| panic!("no {key} in {figures}"))
}

#[test]
fn a_steps_time_is_split_into_parts_that_add_up() {
    let lab = Lab::new();
    lab.train("run", "--ranks 2 --steps 3");
    for line in lab.ok("metrics run").stdout.lines() {
        let perf = |key: &str| number(&serde_json::from_str(line).unwrap(), &format!("perf/{key}"));
        let parts = ["data", "compute", "communication", "optimizer"].map(|part| perf(&format!("{part}_seconds")));
        assert!(parts.iter().all(|&part| part > 0.0) && parts.iter().sum::<f64>() <= perf("step_seconds"), "{line}");
        assert!((perf("samples_per_second") * perf("step_seconds") - 8.0).abs() < 1e-9);
        // By the method's formula, for 167 coarse and 72 force tokens, and 4 samples on a rank.
        let flops = 4.0 * (5.0 * 2.0 * 167.0 * 37_760.0 + 3.0 * (72.0 * 19_392.0 + 171_008.0));
        assert!((perf("tflops_per_rank") * perf("step_seconds") * 1e12 / flops - 1.0).abs() < 1e-9);
        assert!(perf("mfu") > 0.0 && perf("peak_memory_mib") > 1.0);
    }
}

#[test]
fn the_step_benchmark_takes_the_step_that_training_takes() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 1");
    let flags = "--data data --batch 8 --set batch.micro=1 --warmup 0 --steps 1 --threads 2 --save saved";
    let figures = lab.json(&format!("bench step quick.toml {flags}"));
    assert_eq!(figures["loss"], lab.metrics("run")[0]["train/loss"]);
    assert_eq!([&figures["batch"], &figures["micro"], &figures["threads"]], [8, 1, 2]);
    assert!(number(&figures, "seconds_per_step") >= number(&figures, "compute_seconds"));
    assert!(number(&figures, "saved_after_seconds") > 0.0);
    let files = |folder: &str| {
        lab.names(&format!("{folder}/checkpoints"))
            .into_iter()
            .map(|step| lab.names(&format!("{folder}/checkpoints/{step}")).len())
            .sum::<usize>()
    };
    assert_eq!(files("saved") + 1, files("run"), "all but the manifest");

    assert!(lab.ok("bench step quick.toml --steps 1").stdout.contains("\nseconds_per_step "));
}

#[test]
fn the_loader_benchmark_counts_an_epoch_and_its_bytes() {
    let lab = Lab::new();
    let (summary, figures) = (lab.json("data inspect data"), lab.json("bench loader --data data --batch 1"));
    assert_eq!([&figures["steps"], &figures["dataset_bytes"]], [&summary["samples"], &summary["bytes"]]);
    assert!(number(&figures, "bytes_read") > 0.0 && number(&figures, "samples_per_second") > 0.0);
    assert_eq!(lab.json("bench loader --data data --ranks 4 --steps 2 --first-step 90000")["steps"], 2);
}

#[test]
fn the_collective_benchmark_sums_over_any_number_of_ranks() {
    let figures = Lab::empty().json("bench collective --ranks 3 --megabytes 5 --bucket-megabytes 2 --rounds 1");
    assert!((number(&figures, "gigabytes_per_second") * number(&figures, "seconds") - 0.005).abs() < 1e-12);
}

#[test]
fn a_benchmark_that_cannot_work_is_refused() {
    let lab = Lab::new();
    lab.train("run", "--stop-at 1");
    let cases = [
        ("step fact_tnyi", "fact_tnyi"),
        ("step quick.toml --batch 3 --set batch.micro=2", "cannot be split"),
        ("step quick.toml --data nowhere", "no dataset"),
        ("step quick.toml --save run", "is not empty"),
        ("loader --data data --batch 2 --ranks 4", "cannot be split over 4 ranks"),
        ("collective --ranks 32 --megabytes 60000", "above the limit"),
    ];
    for (line, cause) in cases {
        lab.run(&format!("bench {line}")).failed(2, &[cause]);
    }
}
