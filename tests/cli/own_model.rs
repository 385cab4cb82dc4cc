//! The example of `docs/your-model.md`.

use crate::lab::Lab;

#[test]
fn a_family_of_seven_methods_learns_resumes_on_other_ranks_and_replays() {
    let (lab, train) = (Lab::new(), "train mlp_tiny --data data --steps 90 --video-steps 15 --set device=cpu --run");
    lab.ok(&format!("{train} one"));
    lab.ok(&format!("{train} two --ranks 3 --stop-at 7"));
    lab.ok(&format!("{train} two --ranks 2"));
    lab.assert_same("one", "two");
    let losses = Vec::from_iter(lab.metrics("one").iter().filter_map(|step| step["eval/loss"].as_f64()));
    assert!(losses[5] < 0.8 * losses[0], "{losses:?}");
    assert_eq!(lab.json("replay two --step 8")["exact"], true);

    lab.train("fact", "--steps 1");
    lab.ok("report one fact --out report.html");
    assert!(lab.ok("diff one fact").stdout.contains("model.family"));
    lab.run("export one --out policy").failed(2, &["family mlp"]);
    lab.run("eval one").failed(2, &["family mlp"]);
    lab.run(&format!("{train} fact")).failed(2, &["model.family was null"]);
}

#[test]
fn the_page_shows_the_code_that_is_tested() {
    let read = |path: &str| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let files = [
        "models/src/mlp.rs",
        "models/src/model.rs",
        "trainer/src/mlp.rs",
        "trainer/src/family.rs",
        "trainer/src/config/source.rs",
    ];
    let (page, code) = (read("docs/your-model.md"), files.map(read).concat());
    let blocks = page.split("```rust").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let lines = Vec::from_iter(blocks.flat_map(str::lines).map(|line| line.split(" // ").next().unwrap().trim()));
    assert!(lines.len() > 20);
    lines.iter().for_each(|line| assert!(code.contains(line), "{line}"));
}
