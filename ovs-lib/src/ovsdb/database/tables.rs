//! A local copy of the tables that a caller has named.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ovsdb::session::{Mirror, Schema, Status};
use crate::ovsdb::typed::columns_of;
use crate::ovsdb::value::parse_part;
use crate::ovsdb::{Error, Row, RowId, Table, Uuid};

type AnyRow = Arc<dyn Any + Send + Sync>;

/// The replicated tables of a [`Database`](super::Database) at one moment, between two
/// transactions.
///
/// It never changes under its holder, and copies share their rows. A type that was not given to
/// [`DatabaseSpec::table`](super::DatabaseSpec::table) has no rows.
#[derive(Clone, Default)]
pub struct Tables {
    status: Status,
    tables: BTreeMap<&'static str, Rows>,
}

#[derive(Clone)]
struct Rows {
    /// `None` is every column.
    columns: Option<&'static [&'static str]>,
    decode: fn(&Row) -> Result<AnyRow, Error>,
    by_id: RedBlackTreeMapSync<Uuid, AnyRow>,
}

/// How one row differs between two [`Tables`].
#[derive(Debug, PartialEq)]
pub enum RowChange<'a, T> {
    /// The row is new.
    Added(&'a T),
    /// The row has changed.
    Modified {
        /// What it was.
        old: &'a T,
        /// What it is.
        new: &'a T,
    },
    /// The row has gone, and was this.
    Deleted(&'a T),
}

impl Tables {
    pub(super) fn add_table<T: Table + DeserializeOwned + Send + Sync + 'static>(&mut self) {
        let decode = |row: &Row| Ok(Arc::new(row.decode::<T>()?) as AnyRow);
        let rows = Rows { columns: columns_of::<T>(), decode, by_id: Default::default() };
        self.tables.insert(T::NAME, rows);
    }

    /// Whether the monitor was up. If not, the rows are the last ones known.
    pub fn is_connected(&self) -> bool {
        self.status.is_connected
    }

    /// How many full snapshots have been loaded: one for each connection, and 0 before the first.
    pub fn generation(&self) -> u64 {
        self.status.generation
    }

    /// Every row of a table, in order of id.
    pub fn rows<T: Table + 'static>(&self) -> impl Iterator<Item = (RowId<T>, &T)> {
        let rows = self.tables.get(T::NAME).into_iter().flat_map(|rows| &rows.by_id);
        rows.filter_map(|(&id, row)| Some((id.into(), row.downcast_ref()?)))
    }

    /// The row with this id.
    pub fn get<T: Table + 'static>(&self, id: RowId<T>) -> Option<&T> {
        self.tables.get(T::NAME)?.by_id.get(&id.uuid())?.downcast_ref()
    }

    /// What has become of a table since an `older` copy, even one from another connection or the
    /// default one. It takes time for each row of the table, unless none has changed.
    pub fn changes_since<'a, T: Table + PartialEq + 'static>(
        &'a self,
        older: &'a Self,
    ) -> Vec<(RowId<T>, RowChange<'a, T>)> {
        if let Some((now, then)) = self.tables.get(T::NAME).zip(older.tables.get(T::NAME))
            && now.by_id.ptr_eq(&then.by_id)
        {
            return Vec::new();
        }
        let gone = older.rows::<T>().filter(|&(id, _)| self.get(id).is_none());
        let gone = gone.map(|(id, old)| (id, RowChange::Deleted(old)));
        let present = self.rows::<T>().filter_map(|(id, new)| match older.get(id) {
            None => Some((id, RowChange::Added(new))),
            Some(old) if std::ptr::eq(old, new) || old == new => None,
            Some(old) => Some((id, RowChange::Modified { old, new })),
        });
        gone.chain(present).collect()
    }
}

impl Rows {
    fn apply(&mut self, id: Uuid, update: &RawValue) -> Result<(), String> {
        let Some(mut row) = new_row(update)? else {
            self.by_id.remove_mut(&id);
            return Ok(());
        };
        if self.columns.is_some_and(|columns| columns.contains(&"_uuid")) {
            row = row.with("_uuid", id);
        }
        let decoded = (self.decode)(&row).map_err(|error| match error {
            Error::Mismatch(reason) => reason,
            other => other.to_string(),
        })?;
        self.by_id.insert_mut(id, decoded);
        Ok(())
    }
}

/// The row after a `<row-update>`, with all its monitored columns, unless it was deleted.
pub(in crate::ovsdb) fn new_row(update: &RawValue) -> Result<Option<Row>, String> {
    #[derive(Deserialize)]
    struct RowUpdate<'a> {
        #[serde(borrow)]
        new: Option<&'a RawValue>,
    }
    let update: RowUpdate<'_> = serde_json::from_str(update.get()).map_err(|e| e.to_string())?;
    update.new.map(parse_part).transpose()
}

impl Mirror for Tables {
    /// The older method sends whole rows. A caller's type cannot be patched with a difference, so
    /// the newer one would need a second, untyped copy of every row.
    const METHODS: (&'static str, &'static str) = ("monitor", "update");

    fn request(&self, schema: &Schema) -> Result<Value, Error> {
        let mut request = BTreeMap::new();
        for (&name, rows) in &self.tables {
            let table = schema.tables.get(name);
            let table =
                table.ok_or_else(|| Error::Mismatch(format!("there is no table {name}")))?;
            let mut columns = Vec::from_iter(table.columns.keys().map(String::as_str));
            if let Some(wanted) = rows.columns {
                columns.retain(|column| wanted.contains(column));
                columns.extend(wanted.iter().filter(|&&column| column == "_version"));
                for lacking in wanted.iter().filter(|c| **c != "_uuid" && !columns.contains(c)) {
                    tracing::warn!("OVSDB table {name} has no column {lacking}");
                }
            }
            request.insert(name, json!({ "columns": columns }));
        }
        Ok(json!(request))
    }

    fn emptied(&self) -> Self {
        let mut empty = self.clone();
        empty.tables.values_mut().for_each(|rows| rows.by_id = Default::default());
        empty
    }

    fn apply(&mut self, updates: &str) -> Result<(), Error> {
        let updates: BTreeMap<String, BTreeMap<Uuid, &RawValue>> =
            serde_json::from_str(updates).map_err(Error::protocol)?;
        for (name, updates) in updates {
            let Some(rows) = self.tables.get_mut(name.as_str()) else { continue };
            for (id, update) in updates {
                let misfit = |reason| Error::Mismatch(format!("{name} row {id}: {reason}"));
                rows.apply(id, update).map_err(misfit)?;
            }
        }
        Ok(())
    }

    fn status(&mut self) -> &mut Status {
        &mut self.status
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Tables");
        out.field("status", &self.status);
        for (name, rows) in &self.tables {
            out.field(name, &rows.by_id.size());
        }
        out.finish()
    }
}
