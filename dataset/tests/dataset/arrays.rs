//! Import of HDF5 and Zarr. `tests/peers/write_arrays.py` wrote one recording in each layout, with h5py and zarr.

use std::fs;
use std::path::{Path, PathBuf};

use lockstep_dataset::{ActionKind, Channels, Flip, ImportOptions, Part, dry_run, import, import_part};
use lockstep_store::{Error, Result, Store};
use serde_json::Value;
use tempfile::TempDir;

use crate::blocks::{Block, blocks, jpegs};
use crate::bucket::{Bucket, Mishap};
use crate::{Made, assert_close, assert_refused, assert_says, holding_out, is_child, run_as_child, text};

const ZARR: [&str; 4] = ["zarr2_blosc.zip", "zarr2_plain.zarr.zip", "zarr3_plain.zip", "zarr3_sharded.zarr.zip"];
const TASKS: [&str; 3] = ["Öffne die Tür.", "Close the door.", "Close the door."];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers/arrays").join(name).canonicalize().unwrap()
}

/// A fixture in a folder of its own, unpacked if it is a zip.
struct Unpacked {
    root: PathBuf,
    _folder: TempDir,
}

impl Unpacked {
    fn of(name: &str) -> Unpacked {
        let folder = tempfile::tempdir().unwrap();
        if name.ends_with(".zip") {
            zip::ZipArchive::new(fs::File::open(fixture(name)).unwrap()).unwrap().extract(&folder).unwrap();
        } else {
            for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
                fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
            }
        }
        let inner = folder.path().join("toy/replay.zarr");
        Unpacked { root: if inner.exists() { inner } else { folder.path().into() }, _folder: folder }
    }

    fn edit(&self, key: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) {
        fs::write(self.root.join(key), edit(fs::read(self.root.join(key)).unwrap())).unwrap();
    }

    fn import(&self, options: &ImportOptions) -> Result<Made> {
        Made::importing(&self.root, options)
    }
}

fn cut(bytes: Vec<u8>) -> Vec<u8> {
    bytes[..bytes.len() * 2 / 3].to_vec()
}

fn list(names: &str) -> Option<Vec<String>> {
    Some(names.split(',').map(String::from).collect())
}

/// For files that have no rate, and their tasks in this column.
fn with_tasks_in(column: &str) -> ImportOptions {
    ImportOptions { fps: Some(20.0), task_column: Some(column.into()), ..holding_out(1) }
}

fn skipping(options: ImportOptions) -> ImportOptions {
    ImportOptions { skip_bad: true, ..options }
}

fn in_lerobots_form(state: &str) -> Made {
    Made::importing(&fixture("lerobot"), &ImportOptions { state_columns: list(state), ..holding_out(1) }).unwrap()
}

fn tasks(made: &Made) -> Vec<String> {
    let manifest: Value = serde_json::from_slice(&fs::read(made.files("manifests").pop().unwrap()).unwrap()).unwrap();
    manifest["dataset"]["shards"]
        .as_array()
        .unwrap()
        .iter()
        .map(|shard| shard["task"].as_str().unwrap().into())
        .collect()
}

#[track_caller]
fn assert_same_frames(made: &Made, expected: &Made, what: &str) {
    let values = |block: Block| [block.state, block.action, block.latent];
    let all = |made| Vec::from_iter(blocks(made).into_iter().map(|(place, block)| (place, values(block))));
    assert!(all(made) == all(expected), "{what} has other values");
    assert!(jpegs(made) == jpegs(expected) && jpegs(made).len() == 31, "{what} has other images");
    assert_eq!(tasks(made), TASKS, "{what}");
    assert_eq!((made.dataset.held_out(), made.dataset.robot().rate_hz), (vec![2], 20.0), "{what}");
}

#[test]
fn alohas_files_give_the_dataset_that_lerobots_do() {
    let made = Made::importing(&fixture("aloha"), &with_tasks_in("language")).unwrap();
    let expected = in_lerobots_form("observation.state");
    assert_same_frames(&made, &expected, "ALOHA");
    assert_eq!(made.dataset.fingerprint(), expected.dataset.fingerprint());

    let one = Made::importing(
        &fixture("aloha/episode_1.hdf5"),
        &ImportOptions { holdout: Some(0), ..with_tasks_in("/language") },
    );
    assert_eq!(Vec::from_iter(blocks(&one.unwrap()).into_keys()), Vec::from_iter((0..12).map(|row| (1, row))));
}

#[test]
fn alohas_jpegs_have_the_colours_that_its_cameras_gave() {
    let options = ImportOptions { fps: Some(20.0), task: Some(" Drive. ".into()), ..holding_out(0) };
    let made = Made::importing(&fixture("mobile_aloha"), &options).unwrap();
    let as_stored = ImportOptions { channels: Some(Channels::Rgb), ..options.clone() };
    let as_stored = blocks(&Made::importing(&fixture("mobile_aloha"), &as_stored).unwrap());
    let expected = blocks(&in_lerobots_form("observation.state"));
    for (place, block) in blocks(&made) {
        assert_eq!(block.state, expected[&place].state);
        assert_close(&block.latent, &expected[&place].latent, 0.1);
        let [red, green, blue] = block.stored_pixel(1);
        assert_close(&as_stored[&place].stored_pixel(1), &[blue, green, red], 8.0);
    }
    assert_eq!(
        made.dataset.robot().action_names[13..],
        ["action.right_gripper", "base_action.linear_vel", "base_action.angular_vel"]
    );
    assert_eq!(tasks(&made), ["Drive."]);
    assert_says(&dry_run(text(&fixture("mobile_aloha")), &options).unwrap(), &["red and blue swapped"]);

    let copy = Unpacked::of("mobile_aloha");
    copy.edit("episode_0.hdf5", |mut bytes| {
        let end = bytes.windows(2).rposition(|pair| pair == [0xff, 0xd9]).unwrap();
        bytes[end - 8..end + 2].fill(0);
        bytes
    });
    assert_refused(copy.import(&options), &["episode_0.hdf5:observations/images/cam_", "JPEG that is cut short"]);
}

#[test]
fn robomimic_and_libero_need_no_flags() {
    let made = Made::importing(&fixture("robomimic.hdf5"), &holding_out(1)).unwrap();
    assert_same_frames(&made, &in_lerobots_form("0-8"), "robomimic");
    assert_says(&made.warnings(), &["filter keys"]);
    let blind = ImportOptions { cameras: list("none"), ..holding_out(1) };
    assert_eq!(Made::importing(&fixture("robomimic.hdf5"), &blind).unwrap().dataset.robot().environment_columns, 5);

    let upright = Made::importing(&fixture("libero"), &holding_out(1)).unwrap();
    assert_same_frames(&upright, &in_lerobots_form("0-7"), "LIBERO");
    let report = dry_run(text(&fixture("libero")), &holding_out(1)).unwrap();
    assert_says(&report, &["LIBERO's HDF5, 3 episodes at 20 fps", "obs/ee_states + obs/gripper_states [8]", "180°"]);
    let upright = &blocks(&upright)[&(0, 0)].images[0];
    for (flip, corner) in [(Flip::None, (11, 7)), (Flip::Vertical, (11, 0))] {
        let made = Made::importing(&fixture("libero"), &ImportOptions { flip: Some(flip), ..holding_out(1) }).unwrap();
        assert_close(&blocks(&made)[&(0, 0)].stored_pixel(0), &upright[corner].0.map(f32::from), 8.0);
    }
}

#[test]
fn every_kind_of_replay_buffer_gives_the_frames_that_lerobots_files_do() {
    let expected = in_lerobots_form("observation.state");
    for name in ZARR {
        let zipped = Made::importing(&fixture(name), &with_tasks_in("task")).unwrap();
        assert_same_frames(&zipped, &expected, name);
        let unpacked = Unpacked::of(name).import(&with_tasks_in("task")).unwrap();
        assert_eq!(unpacked.dataset.fingerprint(), zipped.dataset.fingerprint(), "{name}");
    }
    let timed = Made::importing(&fixture(ZARR[0]), &ImportOptions { fps: None, ..with_tasks_in("task") }).unwrap();
    assert_same_frames(&timed, &expected, "timestamps");
}

#[test]
fn push_t_has_the_columns_of_its_simulator() {
    let options = ImportOptions {
        fps: Some(10.0),
        task: Some("Push.".into()),
        actions: Some(ActionKind::Delta),
        ..holding_out(1)
    };
    let pixels = Made::importing(&fixture("pusht.zip"), &options).unwrap();
    assert_eq!(pixels.dataset.robot().state_names, ["x", "y"]);
    assert_close(&blocks(&pixels)[&(0, 0)].stored_pixel(0), &[20.0, 30.0, 230.0], 8.0);

    let keypoints =
        Made::importing(&fixture("pusht.zip"), &ImportOptions { cameras: list("none"), ..options }).unwrap();
    assert_eq!(keypoints.dataset.robot().state_names[17], "observation.environment_state.keypoint_7_y");
    // What gym-pusht gives for the block at (100, 200) and an angle of 1.
    let corners = [
        67.582, 149.512, 132.418, 250.488, 107.174, 266.697, 42.338, 165.721, 66.651, 203.587, 82.860, 228.831, 7.128,
        277.458, -9.081, 252.214,
    ];
    assert_close(&blocks(&keypoints)[&(0, 0)].state[..18], &[&[100.0, 400.0], &corners[..]].concat(), 1e-3);
}

#[test]
fn a_missing_rate_and_task_are_asked_for_at_once() {
    let refused = |name: &str, options: &ImportOptions, parts: &[&str]| {
        assert_refused(Made::importing(&fixture(name), options), parts);
    };
    refused("aloha", &holding_out(1), &["--task-column language --fps 50"]);
    refused("pusht.zip", &holding_out(1), &["--task 'what the robot does' --fps 10"]);
    refused("aloha", &with_tasks_in("words"), &["episode_0.hdf5 has no text in words"]);
    refused("aloha", &ImportOptions { fps: Some(0.0), ..holding_out(1) }, &["--fps is 0"]);
    refused("lerobot", &ImportOptions { fps: Some(30.0), ..holding_out(1) }, &["--fps is for HDF5 and Zarr"]);
    let unknown = ImportOptions { state_columns: list("pose"), ..with_tasks_in("language") };
    refused("aloha", &unknown, &["the recording lists action, observations/qpos, observations/qvel"]);
}

#[test]
fn a_file_that_is_cut_off_names_itself() {
    let copy = Unpacked::of("aloha");
    copy.edit("episode_0.hdf5", cut);
    assert_refused(copy.import(&with_tasks_in("language")), &["episode_0.hdf5 is cut short", "--skip-bad"]);
    assert_eq!(copy.import(&skipping(with_tasks_in("language"))).unwrap().skipped(), [0]);
    copy.edit("episode_0.hdf5", |_| "version https://git-lfs.github.com/spec/v1\n".into());
    assert_refused(copy.import(&with_tasks_in("language")), &["episode_0.hdf5 is a Git LFS pointer"]);

    // Nothing tells how many episodes it had.
    let copy = Unpacked::of("libero");
    copy.edit("a_open_demo.hdf5", cut);
    assert_refused(copy.import(&skipping(holding_out(1))), &["a_open_demo.hdf5 is cut short"]);

    let zip = copy.root.join("buffer.zip");
    fs::write(&zip, cut(fs::read(fixture(ZARR[1])).unwrap())).unwrap();
    assert_refused(Made::importing(&zip, &with_tasks_in("task")), &["buffer.zip is cut short"]);

    for name in ZARR {
        let files = Unpacked::of(name);
        for file in Store::open(text(&files.root)).unwrap().list("").unwrap() {
            let is_unread = [".zgroup", "force"].iter().any(|word| file.key.contains(word))
                || (file.key.ends_with("zarr.json") && file.key.matches('/').count() < 2);
            if !is_unread {
                let whole = fs::read(files.root.join(&file.key)).unwrap();
                files.edit(&file.key, cut);
                assert_refused(files.import(&with_tasks_in("task")), &[&format!("{} is cut short", file.key)]);
                files.edit(&file.key, |_| whole);
            }
        }
    }
}

#[test]
fn a_chunk_that_is_not_there_is_never_filled_unasked() {
    let options = ImportOptions { state_columns: list("force"), ..with_tasks_in("task") };
    assert_refused(
        Made::importing(&fixture(ZARR[2]), &options),
        &["data/force/c/1 is missing", "--fill-missing-chunks"],
    );
    let made = Made::importing(&fixture(ZARR[2]), &ImportOptions { fill_missing_chunks: true, ..options }).unwrap();
    assert_eq!([10, 11].map(|row| blocks(&made)[&(1, row)].state[0]), [1.0, 7.0]);
}

#[test]
fn an_unknown_codec_is_named_and_makes_no_episode_bad() {
    let copy = Unpacked::of(ZARR[1]);
    copy.edit("data/cam_high/.zarray", |bytes| {
        String::from_utf8(bytes).unwrap().replace("zstd", "imagecodecs_jpegxl").into()
    });
    let error = assert_refused(copy.import(&skipping(with_tasks_in("task"))), &["data/cam_high", "imagecodecs_jpegxl"]);
    assert!(matches!(error, Error::Refused { .. }));
    copy.import(&ImportOptions { cameras: list("cam_left_wrist"), ..with_tasks_in("task") }).unwrap();

    let newest = Made::importing(&fixture("newest.hdf5"), &with_tasks_in("task"));
    assert!(matches!(assert_refused(newest, &["newest.hdf5:action", "libver"]), Error::Refused { .. }));
}

#[test]
fn an_episode_with_other_lengths_or_values_is_unusable() {
    let copy = Unpacked::of("aloha");
    for (episode, rows, last) in [(3, 4, 0.0), (4, 5, f32::NAN), (5, 5, 0.0)] {
        let mut file = hdf5_pure::FileBuilder::new();
        file.create_dataset("action").with_f32_data(&vec![last; 14 * rows]).with_shape(&[rows as u64, 14]);
        let mut group = file.create_group("observations");
        group.create_dataset("qpos").with_f32_data(&[0.0; 70]).with_shape(&[5, 14]);
        file.add_group(group.finish());
        file.write(copy.root.join(format!("episode_{episode}.hdf5"))).unwrap();
    }
    fs::write(copy.root.join("stats.h5"), "").unwrap();
    let options = ImportOptions { fps: Some(20.0), task: Some("Wave.".into()), ..holding_out(1) };
    let report = dry_run(text(&copy.root), &options).unwrap();
    assert_says(
        &report,
        &["episode_3.hdf5:action has 4 rows", "episode_4.hdf5 has NaN in action[0]", "such as stats.h5"],
    );
    assert_says(&report, &["episode_5.hdf5 has no observations/images/cam_high"]);
    assert_eq!(copy.import(&skipping(options)).unwrap().skipped(), [3, 4, 5]);
}

/// For one episode that has no rate and no task.
fn waving() -> ImportOptions {
    ImportOptions { fps: Some(20.0), task: Some("Wave.".into()), ..holding_out(0) }
}

/// Writes an episode of ALOHA with 5 rows, and what `add` adds to it.
fn write_episode(path: &Path, add: impl FnOnce(&mut hdf5_pure::FileBuilder)) {
    let mut file = hdf5_pure::FileBuilder::new();
    file.create_dataset("action").with_f32_data(&[0.0; 70]).with_shape(&[5, 14]);
    let mut group = file.create_group("observations");
    group.create_dataset("qpos").with_f32_data(&[0.0; 70]).with_shape(&[5, 14]);
    file.add_group(group.finish());
    add(&mut file);
    file.write(path).unwrap();
}

#[test]
fn what_a_recorder_never_wrote_is_not_taken_for_zeros() {
    for name in ["odd/unwritten.hdf5", "odd/half_written.hdf5"] {
        assert_refused(Made::importing(&fixture(name), &waving()), &["hdf5:action has values that were never written"]);
        let filled = Made::importing(&fixture(name), &ImportOptions { fill_missing_chunks: true, ..waving() });
        assert_eq!(blocks(&filled.unwrap())[&(0, 8)].action[0], 0.0);
    }
}

#[test]
fn a_sound_file_that_cannot_be_read_is_neither_called_damaged_nor_taken_in_part() {
    for (name, words) in [("odd/soft_link.hdf5", "a soft link"), ("odd/ragged.hdf5", "rows of different lengths")] {
        let error = assert_refused(Made::importing(&fixture(name), &skipping(waving())), &[words]);
        assert!(matches!(error, Error::Refused { .. }));
    }
    Made::importing(&fixture("odd/ragged.hdf5"), &ImportOptions { cameras: list("none"), ..waving() }).unwrap();
}

#[test]
fn liberos_layout_without_its_convention_is_asked_which_way_is_up() {
    let source = fixture("odd/replayed.hdf5");
    assert_refused(Made::importing(&source, &waving()), &["upside down", "--flip both"]);
    Made::importing(&source, &ImportOptions { cameras: list("none"), ..waving() }).unwrap();
    let made = Made::importing(&source, &ImportOptions { flip: Some(Flip::Both), ..waving() }).unwrap();
    assert_close(&blocks(&made)[&(0, 0)].stored_pixel(0), &[20.0, 30.0, 230.0], 8.0);
}

#[test]
fn a_first_episode_without_cameras_does_not_take_them_from_the_others() {
    let copy = Unpacked::of("aloha");
    write_episode(&copy.root.join("episode_0.hdf5"), |_| {});
    assert_refused(copy.import(&waving()), &["episode_0.hdf5 has no observations/images/cam_high"]);
    let made = copy.import(&skipping(waving())).unwrap();
    assert_eq!((made.skipped(), made.dataset.robot().cameras.len()), (vec![0], 2));
}

#[test]
fn a_timestamp_that_is_no_clock_is_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("episode_0.hdf5");
    for shape in [[1, 1], [5, 2]] {
        write_episode(&path, |file| {
            let times = vec![1.7e9; (shape[0] * shape[1]) as usize];
            file.create_dataset("timestamp").with_f64_data(&times).with_shape(&shape);
            file.set_attr("timestamp", hdf5_pure::AttrValue::String("2024-01-01".into()));
        });
        assert_says(&dry_run(text(&path), &waving()).unwrap(), &["timestamp is not one number for each row"]);
    }
}

#[test]
fn levels_from_0_to_1_may_overshoot() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("episode_0.hdf5");
    write_episode(&path, |file| {
        file.create_dataset("top").with_f32_data(&[1.01, 0.5, 0.25].repeat(5 * 64)).with_shape(&[5, 8, 8, 3]);
    });
    let made = Made::importing(&path, &waving()).unwrap();
    assert_close(&blocks(&made)[&(0, 0)].stored_pixel(0), &[255.0, 128.0, 64.0], 8.0);
}

#[test]
fn a_replay_buffers_arrays_end_with_its_last_episode() {
    let copy = Unpacked::of(ZARR[0]);
    copy.edit("meta/episode_ends/.zarray", |bytes| {
        let mut document: Value = serde_json::from_slice(&bytes).unwrap();
        document["shape"][0] = 2.into();
        document.to_string().into()
    });
    assert_refused(copy.import(&waving()), &["data/state has 31 rows, but the last episode ends at 21"]);
}

#[test]
fn a_rerun_sees_that_the_images_have_changed() {
    let (copy, options) = (Unpacked::of(ZARR[0]), with_tasks_in("task"));
    let resumed = Made::by(|out| {
        assert!(import_part(text(&copy.root), out, &options, Part::new(0, 2).unwrap(), &|_, _| {})?.is_none());
        for (from, to) in [("cam_high", "spare"), ("cam_left_wrist", "cam_high"), ("spare", "cam_left_wrist")] {
            fs::rename(copy.root.join("data").join(from), copy.root.join("data").join(to)).unwrap();
        }
        import(text(&copy.root), out, &options, &|_, _| {})
    });
    assert_eq!(resumed.unwrap().dataset.fingerprint(), copy.import(&options).unwrap().dataset.fingerprint());
}

#[test]
fn parts_and_appends_work_as_for_lerobots_files() {
    let (source, options) = (fixture(ZARR[3]), with_tasks_in("task"));
    let whole = Made::importing(&source, &options).unwrap();
    let in_parts = Made::by(|out| {
        let part = |index| import_part(text(&source), out, &options, Part::new(index, 2).unwrap(), &|_, _| {});
        assert!(part(1)?.is_none());
        part(0).map(Option::unwrap)
    });
    assert_eq!(in_parts.unwrap().dataset.fingerprint(), whole.dataset.fingerprint());

    let first = ImportOptions { episodes: "0-1".parse().ok(), holdout: Some(0), ..with_tasks_in("language") };
    let first = Made::importing(&fixture("aloha"), &first).unwrap();
    let append = ImportOptions { append: true, ..with_tasks_in("language") };
    let dataset = import(text(&fixture("aloha")), first.url(), &append, &|_, _| {}).unwrap();
    assert_same_frames(&Made { dataset, ..first }, &whole, "an append");
}

#[test]
fn a_bucket_gives_the_same_dataset_as_a_folder() {
    let sources = [("aloha", "language"), ("robomimic.hdf5", "ep_meta.lang"), (ZARR[3], "task"), ("sharded", "task")];
    let copy = Unpacked::of(ZARR[3]);
    let local = |name| if name == "sharded" { copy.root.clone() } else { fixture(name) };
    if is_child() {
        for (name, column) in sources {
            let remote = Made::importing(format!("s3://bucket/{name}").as_ref(), &with_tasks_in(column)).unwrap();
            let local = Made::importing(&local(name), &with_tasks_in(column)).unwrap();
            assert_eq!(remote.dataset.fingerprint(), local.dataset.fingerprint(), "{name}");
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    sources.iter().for_each(|(name, _)| std::os::unix::fs::symlink(local(name), folder.path().join(name)).unwrap());
    let bucket = Bucket::serving(folder.path());
    bucket.script(&[Mishap::Status(503, "SlowDown")]);
    run_as_child(bucket.variables());
}

#[test]
fn a_bucket_that_refuses_in_the_middle_of_a_file_makes_no_episode_bad() {
    if is_child() {
        let outcome = Made::importing("s3://bucket/aloha".as_ref(), &skipping(with_tasks_in("language")));
        return assert!(matches!(outcome, Err(Error::Refused { .. })), "{outcome:?}");
    }
    // The first block of each file comes, and what lies beyond does not.
    let copy = Unpacked::of("aloha");
    let mut file = hdf5_pure::FileBuilder::new();
    file.create_dataset("action").with_f32_data(&vec![0.0; 14 * 9000]).with_shape(&[9000, 14]);
    let mut group = file.create_group("observations");
    group.create_dataset("qpos").with_f32_data(&vec![0.0; 14 * 9000]).with_shape(&[9000, 14]);
    file.add_group(group.finish());
    file.write(copy.root.join("episode_3.hdf5")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(&copy.root, folder.path().join("aloha")).unwrap();
    let bucket = Bucket::answering(folder.path(), |request, folder| match request.headers.get("range") {
        Some(range) if !range.starts_with("bytes=0-") => crate::bucket::failure(403, "AccessDenied"),
        _ => crate::bucket::answer(request, folder),
    });
    run_as_child(bucket.variables());
}

#[test]
fn other_formats_are_named_with_their_converters() {
    let refused = |file: &str, source: &str, parts: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        Store::open(text(folder.path())).unwrap().put(file, "x".into()).unwrap();
        assert_refused(Made::importing(&folder.path().join(source), &holding_out(1)), parts);
    };
    refused("1.0.0/bridge-train.tfrecord-00000-of-01024", "", &["an RLDS dataset", "openx2lerobot"]);
    refused("day1/run_0.mcap", "day1", &["an MCAP recording", "forge convert"]);
    refused("run.BAG", "run.BAG", &["run.BAG is a ROS 1 bag", "forge convert"]);
    refused("run/run_0.db3", "", &["a ROS 2 bag", "forge convert"]);
    refused("real/replay_buffer.zarr/.zgroup", "real", &["give", "real/replay_buffer.zarr"]);
    refused("cube/episode_0.hdf5", "", &["give", "/cube"]);
    refused("a.hdf5", "a.hdf5", &["a.hdf5 is not readable as HDF5"]);
    refused("a.hdf5", "b.hdf5", &["b.hdf5 is missing"]);
    assert_refused(Made::importing(&fixture("../robomme"), &holding_out(1)), &["RoboMME", "needs --for"]);
}
