//! The options and files that several commands read.

pub mod filter;
pub mod parse;
pub mod records;
pub mod task_options;
