//! The building blocks with which commands present their results: tables and numbers for the
//! terminal, and HTML pages with charts.

pub mod page;
pub mod table;
