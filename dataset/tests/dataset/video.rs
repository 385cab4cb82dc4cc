//! Import of cameras.

use std::fs;
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{BinaryArray, StringArray, StructArray};
use image::{ImageFormat, RgbImage};
use lockstep_dataset::{Dataset, ImportOptions, View, import};
use lockstep_store::Store;

use crate::bad_recordings::{Fault, LFS_POINTER, assert_last_is_unusable, cut_in_half};
use crate::blocks::blocks;
use crate::bucket::Bucket;
use crate::recording::{Columns, Recording, colour, integers};
use crate::{
    Made, assert_close, assert_refused, assert_says, at_20_hz, holding_out, is_child, padded_to, run_as_child,
};

use serde_json::json;

#[track_caller]
pub fn assert_shows(pixel: [f32; 3], camera: usize, frame: usize) {
    assert_close(&pixel, &colour(camera, frame).map(f32::from), 8.0);
}

pub fn with_cameras(cameras: &[&str]) -> ImportOptions {
    ImportOptions { cameras: Some(cameras.iter().map(|name| name.to_string()).collect()), ..holding_out(0) }
}

fn views(made: &Made) -> Vec<(&str, View)> {
    let cameras = made.dataset.robot().tiled_cameras();
    cameras.map(|(camera, view)| (camera.name.trim_start_matches("observation.images."), view)).collect()
}

#[test]
#[ignore = "needs ffmpeg"]
fn each_view_has_its_quarter_and_each_step_its_frame() {
    let made = Recording::new(30.0, &[40]).with_cameras(&["right_wrist", "head_left", "left_wrist"]);
    let blocks = blocks(&made.import(&at_20_hz(0)).unwrap());
    assert_eq!(blocks.len(), 27);
    for (step, block) in blocks.values().enumerate() {
        for (camera, y, x) in [(1, 0, 0), (1, 19, 39), (0, 0, 40), (0, 19, 79), (2, 20, 0), (2, 39, 39)] {
            assert_shows(block.pixel(y, x), camera, step * 3 / 2);
        }
        assert_eq!(block.pixel(20, 40), [0.0; 3]);
    }
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_held_out_episode_keeps_its_head_camera() {
    let recording = Recording::new(10.0, &[3, 12]).with_cameras(&["top"]);
    // The video's own clock has a gap, which must not make frames repeat.
    let gap = ["-vf", "setpts=N+3*gt(N\\,5)", "-fps_mode", "passthrough"];
    recording.write_video("top", 1, (0..12).map(|frame| colour(0, frame)), &gap);
    let made = recording.import(&at_20_hz(1)).unwrap();
    let jpegs = made.dataset.held_out_episode(1, padded_to(64)).unwrap().head_camera().unwrap();
    assert_eq!((jpegs.len(), made.files("cameras").len()), (24, 1));
    for (step, jpeg) in jpegs.iter().enumerate() {
        let decoded = image::load_from_memory(jpeg).unwrap().into_rgb8();
        assert_eq!(decoded.dimensions(), (320, 240));
        assert_shows(decoded.get_pixel(100, 100).0.map(f32::from), 0, step / 2);
    }
    made.dataset.verify(None, &|_, _| {}).unwrap();
}

#[test]
#[ignore = "needs ffmpeg"]
fn cameras_are_placed_by_name_or_as_listed() {
    let recording = Recording::new(20.0, &[2]).with_cameras(&["hand_eye", "side"]);
    recording.declare_camera("top", json!({"dtype": "video", "info": {"video.is_depth_map": true}}));
    let made = recording.import(&holding_out(0)).unwrap();
    assert_eq!(views(&made), [("side", View::Head), ("hand_eye", View::LeftWrist)]);
    let made = recording.import(&with_cameras(&["observation.images.hand_eye", "side"])).unwrap();
    assert_eq!(views(&made), [("hand_eye", View::Head), ("side", View::LeftWrist)]);
    let made = recording.import(&with_cameras(&["side", "none", "hand_eye"])).unwrap();
    assert_eq!(views(&made), [("side", View::Head), ("hand_eye", View::RightWrist)]);
    assert_refused(recording.import(&with_cameras(&["sid"])), &["--cameras sid", "observation.images.side"]);
    assert_refused(recording.import(&with_cameras(&["side", "side"])), &["twice"]);
    let outside = with_cameras(&["side", "none", "none", "hand_eye"]);
    let made = recording.import(&outside).unwrap();
    assert_eq!((views(&made), made.dataset.robot().cameras.len()), (vec![("side", View::Head)], 2));
    assert_refused(recording.import(&ImportOptions { image_size: Some(0), ..outside }), &["at most three"]);

    let recording = recording.with_cameras(&["left_wrist", "right_wrist"]);
    assert_refused(recording.import(&holding_out(0)), &["cannot tell which", "observation.images.hand_eye"]);
    let made = recording.with_cameras(&["cam_high"]).import(&holding_out(0)).unwrap();
    assert_eq!(views(&made), ["cam_high", "left_wrist", "right_wrist"].into_iter().zip(View::ALL).collect::<Vec<_>>());
    assert_eq!(made.dataset.summary().cameras[3..], ["observation.images.side", "observation.images.hand_eye"]);
}

/// Overwrites the later frames and spares the index, so that only decoding finds the fault.
pub fn spoil_frames(recording: &Recording, episode: usize) {
    spoil_frames_of(&recording.video("top", episode));
}

pub fn spoil_frames_of(video: &Path) {
    let mut bytes = fs::read(video).unwrap();
    let [frames, index] = [b"mdat", b"moov"].map(|name| bytes.windows(4).position(|word| word == name).unwrap());
    bytes[(frames + index) / 2..index - 4].fill(0x55);
    fs::write(video, bytes).unwrap();
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_bad_video_is_named_or_skipped() {
    let faults: [(&str, Fault); 7] = [
        ("--cameras none", |r| fs::remove_file(r.video("top", 2)).unwrap()),
        ("git lfs pull", |r| fs::write(r.video("top", 2), LFS_POINTER).unwrap()),
        ("cannot decode", |r| fs::write(r.video("top", 2), "").unwrap()),
        ("cannot decode", |r| cut_in_half(&r.video("top", 2))),
        ("cannot decode", |r| spoil_frames(r, 2)),
        ("only 29 frames for 30 rows", |r| r.write_video("top", 2, (0..29).map(|frame| colour(0, frame)), &[])),
        ("60 frames for 30 rows", |r| r.write_video("top", 2, (0..60).map(|frame| colour(0, frame)), &[])),
    ];
    let recording = Recording::new(20.0, &[2, 2, 30]).with_cameras(&["top"]);
    let sound = fs::read(recording.video("top", 2)).unwrap();
    for (cause, fault) in faults {
        fs::write(recording.video("top", 2), &sound).unwrap();
        fault(&recording);
        assert_last_is_unusable(&recording, "observation.images.top/episode_000002.mp4", cause);
    }
    assert_eq!(recording.import(&with_cameras(&[])).unwrap().dataset.summary().episodes, 3);
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_late_failure_leaves_no_dataset() {
    let recording = Recording::new(20.0, &[30, 2]).with_cameras(&["top"]);
    spoil_frames(&recording, 0);
    assert_refused(recording.import(&holding_out(1)), &["episode 0", "cannot decode"]);
    let outcome = recording.import(&ImportOptions { skip_bad: true, ..holding_out(1) });
    assert_refused(outcome, &["no episode is left to train on", "episode 0"]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn a_video_that_ends_a_little_late_gets_a_warning() {
    let recording = Recording::new(20.0, &[10]).with_cameras(&["top"]);
    recording.write_video("top", 0, (0..12).map(|frame| colour(0, frame)), &[]);
    let made = recording.import(&holding_out(0)).unwrap();
    assert_says(&made.warnings(), &["episode 0", "12 frames for 10 rows"]);
    assert_shows(blocks(&made)[&(0, 9)].pixel(0, 0), 0, 9);
}

#[test]
#[ignore = "needs ffmpeg"]
fn extra_frames_are_not_paired_with_rows_that_have_gaps_or_start_late() {
    let recording = Recording::new(20.0, &[2, 2, 10]).with_cameras(&["top"]);
    recording.write_video("top", 2, (0..12).map(|frame| colour(0, frame)), &[]);
    recording.set_times(2, |row| (if row < 5.0 { row } else { row + 2.0 }) / 20.0);
    assert_last_is_unusable(&recording, "episode_000002.mp4", "whose timestamps have gaps");
    recording.set_times(2, |row| (row + 2.0) / 20.0);
    assert_last_is_unusable(&recording, "episode_000002.mp4", "whose timestamps do not start at 0");
    recording.set_columns(2, vec![("frame_index", integers(2..12))]);
    assert_last_is_unusable(&recording, "episode_000002.mp4", "whose frame_index does not count up from 0");
}

#[test]
#[ignore = "needs ffmpeg"]
fn codec_and_size_come_from_the_stream() {
    let recording = Recording::new(20.0, &[12]);
    recording.declare_camera("top", json!({"dtype": "video", "shape": [3, 480, 640], "info": {"video.codec": "av1"}}));
    for options in ["-c:v libx264 -s 322x182", "-c:v libx265 -x265-params log-level=0", "-s 1280x720", "-s 18x16"] {
        recording.write_video("top", 0, (0..12).map(|frame| colour(0, frame)), &Vec::from_iter(options.split(' ')));
        let blocks = blocks(&recording.import(&holding_out(0)).unwrap());
        blocks.values().enumerate().for_each(|(step, block)| assert_shows(block.pixel(19, 39), 0, step));
    }
}

#[test]
fn images_may_be_in_the_table_or_named_by_it() {
    let recording = Recording::new(30.0, &[3, 30, 30]);
    recording.declare_camera("top", json!({"dtype": "image"}));
    let set = |episode: usize, odd_one: Option<(Option<Vec<u8>>, &str)>| {
        let cell = |row: usize| {
            let (mut bytes, format) = (Vec::new(), [ImageFormat::Png, ImageFormat::Jpeg][row % 2]);
            let decoded = RgbImage::from_pixel([64, 333][row % 2], 90, colour(0, row).into());
            decoded.write_to(&mut Cursor::new(&mut bytes), format).unwrap();
            recording.write(&format!("images/{row}"), &bytes);
            let cell = ((!row.is_multiple_of(4)).then_some(bytes), format!("images/{row}"));
            odd_one.clone().filter(|_| row == 3).map_or(cell, |(bytes, path)| (bytes, path.into()))
        };
        let (bytes, paths): (Vec<_>, Vec<_>) = (0..recording.lengths[episode]).map(cell).unzip();
        let fields: Columns =
            vec![("bytes", Arc::new(BinaryArray::from_iter(bytes))), ("path", Arc::new(StringArray::from(paths)))];
        recording
            .set_columns(episode, vec![("observation.images.top", Arc::new(StructArray::try_from(fields).unwrap()))]);
    };
    (0..3).for_each(|episode| set(episode, None));
    let made = recording.import(&at_20_hz(1)).unwrap();
    for (&(_, step), block) in &blocks(&made) {
        assert_shows(block.pixel(10, 10), 0, step as usize * 3 / 2);
    }
    assert_eq!(made.dataset.held_out_episode(2, padded_to(3)).unwrap().head_camera().unwrap().len(), 20);

    for (cause, bytes, path) in [
        ("no PNG or JPEG image in observation.images.top at row 3", Some(b"text".to_vec()), ""),
        ("images/lost at row 3, which is missing", None, "images/lost"),
        ("leads outside", None, "../secret.png"),
        ("leads outside", None, "/etc/hostname"),
    ] {
        set(2, Some((bytes, path)));
        assert_last_is_unusable(&recording, "episode_000002.parquet", cause);
    }
}

#[test]
#[ignore = "needs ffmpeg"]
fn buckets_give_the_same_dataset_as_folders() {
    if is_child() {
        import("s3://bucket", "s3://bucket/out", &holding_out(1), &|_, _| {}).unwrap();
    } else {
        let recording = Recording::new(30.0, &[5, 5]).with_cameras(&["top"]);
        let bucket = Bucket::serving(recording.folder.path());
        run_as_child(bucket.variables());
        let uploaded = Dataset::open_in(Store::with_variables("s3://bucket/out", bucket.variables()).unwrap()).unwrap();
        assert_eq!(uploaded.fingerprint(), recording.import(&holding_out(1)).unwrap().dataset.fingerprint());
    }
}

#[test]
fn without_ffmpeg_only_video_is_refused() {
    if !is_child() {
        return run_as_child(vec![("PATH".into(), "/nowhere".into())]);
    }
    let recording = Recording::new(20.0, &[5]);
    recording.declare_camera("top", json!({"dtype": "video"}));
    let outcome = recording.import(&ImportOptions { skip_bad: true, ..holding_out(0) });
    assert_refused(outcome, &["needs the program ffmpeg", "--cameras none"]);
    assert_eq!(recording.import(&with_cameras(&[])).unwrap().dataset.samples(), 5);
}
