//! Presents figures to people: tables for the terminal, and HTML pages with charts.

pub mod page;
pub mod table;
