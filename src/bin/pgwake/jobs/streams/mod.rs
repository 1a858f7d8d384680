//! The jobs' output, on its way from their pipes to the worker's streams and the log files.

pub mod capture;
pub mod logs;
pub mod order;
pub mod printer;
pub mod relay;
