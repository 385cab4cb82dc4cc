//! Import of sound recordings, quirks included. Cameras are in `video`.

use std::fs;
use std::sync::{Arc, Mutex};

use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{ArrayRef, FixedSizeListArray, LargeListArray};
use lockstep_dataset::{ActionKind, ImportOptions, Touch, import};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};

use crate::blocks::blocks;
use crate::recording::{ACTION, Recording, STATE, action, integers, lists, pose, state, write_compressed};
use crate::{Made, assert_close, assert_refused, assert_says, at_20_hz, holding_out, padded_to, text};

fn fingerprint(recording: &Recording) -> String {
    recording.import(&holding_out(0)).unwrap().dataset.fingerprint().into()
}

#[test]
fn each_step_takes_the_latest_row_at_or_before_it() {
    for (hundredths, steps) in [(1000, 100), (2000, 50), (2997, 34), (3000, 34), (5000, 20)] {
        let made = Recording::new(hundredths as f64 / 100.0, &[50]).import(&at_20_hz(0)).unwrap();
        let row = |step: usize| step.min(steps - 1) * hundredths / 2000;
        let blocks = blocks(&made);
        assert_eq!(blocks.len(), steps);
        for (t, block) in blocks.values().enumerate() {
            assert_eq!(block.state, state(0, row(t)));
            assert_eq!(block.action, (t..t + 16).flat_map(|t| action(0, row(t))).collect::<Vec<_>>());
            assert_eq!(block.future_state, (t + 1..t + 17).flat_map(|t| state(0, row(t))).collect::<Vec<_>>());
            assert!(block.latent.is_empty());
        }
    }
}

#[test]
fn the_last_episodes_are_held_out_and_do_not_count_in_statistics() {
    let made = Recording::new(20.0, &[20, 20, 90, 90]).import(&ImportOptions { stride: 4, ..holding_out(2) }).unwrap();
    assert_eq!((made.dataset.held_out(), made.dataset.samples()), (vec![2, 3], 10));
    assert_eq!(made.dataset.statistics().state.q99[..2], [19.0, 1.0]);
    assert_eq!(made.dataset.statistics().state.mean[..2], [9.5, 0.5]);

    let episode = made.dataset.held_out_episode(3, padded_to(8)).unwrap();
    assert_eq!((episode.frames(), episode.task(), episode.head_camera().unwrap().len()), (90, "Wave.", 0));
    assert!(episode.starts().into_iter().all(|start| episode.sample(start).frame == start as u64));
    assert_refused(made.dataset.held_out_episode(1, padded_to(8)).map(drop), &["[2, 3], not 1"]);
}

#[test]
fn by_default_a_tenth_is_held_out() {
    for (episodes, held_out) in [(1, 0), (2, 1), (25, 2), (120, 10)] {
        let made = Recording::new(20.0, &vec![1; episodes]).import(&ImportOptions::default()).unwrap();
        assert_eq!(made.dataset.held_out().len(), held_out);
    }
}

#[test]
fn progress_counts_every_episode() {
    let (recording, seen) = (Recording::new(20.0, &[5, 5, 5]), Mutex::new(Vec::new()));
    let progress = |done, total| seen.lock().unwrap().push((done, total));
    Made::by(|out| import(text(recording.folder.path()), out, &holding_out(1), &progress)).unwrap();
    let mut seen = seen.into_inner().unwrap();
    seen.sort();
    assert_eq!(seen, [(0, 3), (1, 3), (2, 3), (3, 3)]);
}

#[test]
fn facts_layout_needs_no_flags() {
    let made = Recording::with_poses_and_touch(&[40, 20]).import(&ImportOptions::default()).unwrap();
    let robot = made.dataset.robot();
    assert_eq!((robot.actions, robot.touch), (ActionKind::Eef62, Some(Touch { fingers: 10, channels: 6 })));
    let blocks = blocks(&made);
    assert_eq!(blocks[&(0, 5)].state, pose(5.0));
    for t in [0, 20, 39] {
        let first_channel: Vec<f32> = blocks[&(0, t as u64)].touch.iter().step_by(60).copied().collect();
        assert_eq!(first_channel, (t - 15..=t + 12).map(|t: i32| 100.0 * t.clamp(0, 39) as f32).collect::<Vec<_>>());
    }
    // The left arm's y is always 1, so only a delta can be negative.
    assert!(made.dataset.statistics().action.q01[1] < 0.0);
}

#[test]
fn plain_columns_are_eef62_only_if_they_hold_rotations() {
    let recording = Recording::new(20.0, &[20, 20]);
    let set = |episode, row_of: fn(f32) -> Vec<f32>| {
        let column = lists((0..20).map(|row| row_of(row as f32)));
        recording.set_columns(episode, vec![(STATE, column.clone()), (ACTION, column)]);
    };
    let kind =
        |actions| recording.import(&ImportOptions { actions, ..holding_out(0) }).unwrap().dataset.robot().actions;
    (0..2).for_each(|episode| set(episode, pose));
    assert_eq!([kind(None), kind(Some(ActionKind::Absolute))], [ActionKind::Eef62, ActionKind::Absolute]);

    set(1, |time| if time == 3.0 { vec![0.0; 62] } else { pose(time) });
    assert_refused(recording.import(&holding_out(0)), &["episode_000001", "without a rotation at row 3"]);

    (0..2).for_each(|episode| set(episode, |time| (0..62).map(|joint| (time + joint as f32).sin()).collect()));
    assert_eq!(kind(None), ActionKind::Absolute);
}

#[test]
fn deltas_are_the_users_choice_and_spare_the_gripper() {
    let recording = Recording::new(20.0, &[40, 40]);
    let import = |actions| recording.import(&ImportOptions { actions, ..holding_out(1) }).unwrap();
    assert_eq!(import(None).dataset.robot().actions, ActionKind::Absolute);

    let made = import(Some(ActionKind::Delta));
    let quantiles = &made.dataset.statistics().action;
    assert_eq!((&quantiles.q01[..], &quantiles.q99[..]), (&[0.5, 0.0, 0.0][..], &[15.5, 0.0, 1.0][..]));
    // The elbow is constant in training, and 2000 of its units away here: -(2 + ln(1 + 1998 / 0.5) / 2).
    let sample = made.dataset.held_out_episode(1, padded_to(4)).unwrap().sample(9);
    assert_close(&sample.target[..4], &[-1.0, -6.1467, 1.0, 0.0], 1e-4);

    let made = import(Some(ActionKind::Velocity));
    assert!(made.dataset.statistics().future_state.is_some());
    assert_eq!(made.dataset.repeat_baseline(&[0.0; 4], 4), None);
}

#[test]
fn quirks_give_the_same_dataset() {
    let quirks: [fn(&Recording); 7] = [
        |r| r.edit_info(|info| info["codebase_version"] = json!("v2.0")),
        |r| r.edit_info(|info| info["data_path"] = json!("data/{episode_file}.parquet")),
        |r| r.edit_info(|info| info["features"][STATE]["shape"] = json!([99])),
        |r| {
            r.edit_info(|info| {
                info["features"][ACTION]["names"] = json!({"motors": [["shoulder", "elbow", "gripper"]]})
            })
        },
        |r| {
            r.edit_info(|info| info["data_path"] = json!("./my tables/{episode_index:02d}.parquet"));
            fs::rename(r.table(0), r.path("my tables/00.parquet")).unwrap();
        },
        |r| {
            for key in ["meta/info.json", "meta/episodes.jsonl"] {
                r.write(key, format!("\u{feff}{}\r\n\r\n", fs::read_to_string(r.path(key)).unwrap().trim_end()));
            }
        },
        |r| {
            let whole = (0..20).map(|row| Some(state(0, row).into_iter().map(|value| Some(value as i64))));
            let fixed: ArrayRef = Arc::new(FixedSizeListArray::from_iter_primitive::<Int64Type, _, _>(whole, 3));
            let wide = (0..20).map(|row| Some(action(0, row).into_iter().map(|value| Some(f64::from(value)))));
            let large: ArrayRef = Arc::new(LargeListArray::from_iter_primitive::<Float64Type, _, _>(wide));
            r.write_table(0, vec![(ACTION, large), ("unknown", fixed.clone()), (STATE, fixed)]);
        },
    ];
    let clean = fingerprint(&Recording::new(30.0, &[20]));
    for (index, quirk) in quirks.into_iter().enumerate() {
        let recording = Recording::new(30.0, &[20]);
        quirk(&recording);
        assert_eq!(fingerprint(&recording), clean, "quirk {index}");
    }
}

#[test]
fn every_compression_of_parquet_gives_the_same_dataset() {
    let recording = Recording::new(30.0, &[20]);
    let clean = fingerprint(&recording);
    let reader = ParquetRecordBatchReaderBuilder::try_new(fs::File::open(recording.table(0)).unwrap()).unwrap();
    let batch = reader.build().unwrap().next().unwrap().unwrap();
    for compression in ["snappy", "gzip(6)", "lz4", "lz4_raw", "brotli(1)", "zstd(3)"] {
        write_compressed(&recording.table(0), batch.clone(), compression.parse().unwrap());
        assert_eq!(fingerprint(&recording), clean, "{compression}");
    }
}

#[test]
fn metadata_as_editors_save_it_gives_the_same_dataset() {
    let pretty = |text: &str| {
        let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        values.map(|value| format!("{:#}\n", value.unwrap())).collect::<String>()
    };
    let edits: [&dyn Fn(&str) -> String; 8] = [
        &|text| format!("\u{feff}{text}"),
        &|text| pretty(text).replace('\n', "\r\n"),
        &|text| pretty(text).replace("  ", "\t"),
        &|text| text.replace('\n', "  \n\n"),
        &|text| text.trim_end().into(),
        &|text| text.lines().rev().collect::<Vec<_>>().join("\n"),
        &|text| text.replace("30.0", "30").replace(":20", ":20.0").replace('é', "\\u00e9"),
        &|text| text.replace(":1,", ":1.0,").replace(": 1,", ": 1.0,").replace(":1000", ":1000.0"),
    ];
    let edited = |edit: &dyn Fn(&str) -> String| {
        let recording = Recording::new(30.0, &[20, 20]);
        recording.write(
            "meta/tasks.jsonl",
            "{\"task_index\": 0, \"task\": \"Wave.\"}\n{\"task_index\": 1, \"task\": \"Café\"}\n",
        );
        recording.set_columns(1, vec![("task_index", integers([1; 20]))]);
        for key in ["meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl"] {
            recording.write(key, edit(&fs::read_to_string(recording.path(key)).unwrap()));
        }
        recording.write("data/chunk-000/._episode_000000.parquet", "what macOS leaves");
        let made = recording.import(&holding_out(0)).unwrap();
        assert_eq!(made.dataset.tasks(), ["Café", "Wave."]);
        made.dataset.fingerprint().to_string()
    };
    let clean = edited(&|text| text.into());
    edits.into_iter().enumerate().for_each(|(index, edit)| assert_eq!(edited(edit), clean, "edit {index}"));
}

#[test]
fn rows_count_for_more_than_metadata() {
    let recording = Recording::new(20.0, &[20, 20]);
    recording.write("meta/episodes.jsonl", r#"{"episode_index": 0, "length": 25, "unknown": null}"#);
    recording.edit_info(|info| {
        (info["total_episodes"], info["total_frames"]) = (json!(3), json!(99));
        (info["splits"], info["note"]) = (json!({"train": "0:57639"}), json!({"from": "/elsewhere"}));
    });
    let made = recording.import(&holding_out(0)).unwrap();
    assert!(blocks(&made).values().map(|block| block.state[0] as usize).eq(0..20));
    let parts =
        ["counts 25 rows", "counts 3 episodes", "counts 99 frames", "0:57639", "such as data/chunk-000/episode_000001"];
    assert_says(&made.warnings(), &parts);
}

#[test]
fn quantiles_are_computed_whatever_the_recording_says() {
    let recording = Recording::new(20.0, &[101]);
    recording.write("meta/stats.json", json!({STATE: {"q01": [7, 7, 7], "q99": [8, 8, 8]}}).to_string());
    let made = recording.import(&holding_out(0)).unwrap();
    let quantiles = &made.dataset.statistics().state;
    assert_eq!((&quantiles.q01[..], &quantiles.q99[..]), (&[1.0, 0.0, 0.0][..], &[99.0, 0.0, 6.0][..]));
}
