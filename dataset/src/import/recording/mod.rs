//! A recording's features, episodes and rows, and LeRobot's files of them. Rows and video streams count for more than
//! what the metadata says of them.

pub(super) mod array;
pub(super) mod array_episode;
mod cache;
mod columns;
mod episodes;
mod files;
mod info;
mod parquet_table;
mod pick;
mod pick_lists;
mod resampling;
mod table;
mod tables;
mod tasks;

pub(super) use cache::Cache;
pub(super) use columns::{Columns, ENVIRONMENT, TIMESTAMP, TaskSource};
pub(super) use episodes::{Clip, Entry, Span, read_episodes};
pub(super) use files::{Files, Local, refuse_lfs_pointer};
pub(super) use info::{Feature, INFO, Info, Layout, check_inside};
pub(super) use parquet_table::{ParquetTable, scalars, texts_at};
pub(super) use pick::Pick;
pub(super) use pick_lists::pick_places;
pub(super) use resampling::{Quantity, SAME_RATE, Timing};
pub(super) use table::{Joined, RowCount, Table, Usable};
pub(super) use tables::{Rows, TableSource, Tables, table_files};
pub(super) use tasks::{Tasks, read_tasks};
