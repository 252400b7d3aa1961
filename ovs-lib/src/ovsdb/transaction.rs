//! Transactions on any table (RFC 7047, section 5.2).

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::typed::columns_of;
use super::value::parse_part;
use super::{Atom, Datum, Error, Row, RowId, Table};

/// A test on a column. A list of them picks the rows that pass all; an empty list picks every row.
#[derive(Debug, Clone, Serialize)]
pub struct Condition(&'static str, &'static str, Datum);

impl Condition {
    /// The row is the one with this id.
    pub fn row(id: impl Into<Uuid>) -> Self {
        Self::equals("_uuid", id.into())
    }

    /// The column has this value.
    pub fn equals(column: &'static str, value: impl Into<Datum>) -> Self {
        Self(column, "==", value.into())
    }

    /// The column has any other value.
    pub fn differs(column: &'static str, value: impl Into<Datum>) -> Self {
        Self(column, "!=", value.into())
    }

    /// The set or map has all of these members.
    pub fn includes(column: &'static str, members: impl Into<Datum>) -> Self {
        Self(column, "includes", members.into())
    }

    /// The set or map has none of these members.
    pub fn excludes(column: &'static str, members: impl Into<Datum>) -> Self {
        Self(column, "excludes", members.into())
    }
}

/// A change to a column, relative to whatever it holds when the server gets there.
#[derive(Debug, Clone, Serialize)]
pub struct Mutation(&'static str, &'static str, Datum);

impl Mutation {
    /// Adds to an integer.
    pub fn add(column: &'static str, amount: i64) -> Self {
        Self(column, "+=", amount.into())
    }

    /// Adds members to a set or map. A key that a map already has keeps its value.
    pub fn insert(column: &'static str, members: impl Into<Datum>) -> Self {
        Self(column, "insert", members.into())
    }

    /// Removes members from a set, or keys or pairs from a map.
    pub fn delete(column: &'static str, members: impl Into<Datum>) -> Self {
        Self(column, "delete", members.into())
    }
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Operation {
    Insert {
        table: &'static str,
        uuid: Uuid,
        row: Row,
    },
    Select {
        table: &'static str,
        r#where: Vec<Condition>,
        #[serde(skip_serializing_if = "Option::is_none")]
        columns: Option<Vec<&'static str>>,
    },
    Update {
        table: &'static str,
        r#where: Vec<Condition>,
        row: Row,
    },
    Mutate {
        table: &'static str,
        r#where: Vec<Condition>,
        mutations: Vec<Mutation>,
    },
    Delete {
        table: &'static str,
        r#where: Vec<Condition>,
    },
    Wait {
        table: &'static str,
        r#where: Vec<Condition>,
        columns: [&'static str; 1],
        until: &'static str,
        rows: [Row; 0],
        #[serde(skip_serializing_if = "Option::is_none")]
        timeout: Option<u32>,
    },
    Comment {
        comment: Atom,
    },
    Commit {
        durable: bool,
    },
}

impl Operation {
    fn describe(&self) -> String {
        match self {
            Self::Insert { table, .. } => format!("insert on {table}"),
            Self::Select { table, .. } => format!("select on {table}"),
            Self::Update { table, .. } => format!("update on {table}"),
            Self::Mutate { table, .. } => format!("mutate on {table}"),
            Self::Delete { table, .. } => format!("delete on {table}"),
            Self::Wait { table, .. } => format!("wait on {table}"),
            Self::Comment { .. } => "a comment".into(),
            Self::Commit { .. } => "a durable commit".into(),
        }
    }
}

/// One operation of a [`Transaction`], by which to find its part of the [`Results`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step(usize);

/// Operations that the server carries out in order: all of them, or none.
///
/// It serializes as the array of its operations, in the JSON of RFC 7047.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(transparent)]
pub struct Transaction {
    operations: Vec<Operation>,
}

impl Transaction {
    /// A transaction with no operations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether it has no operations.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Adds a row, and returns its id, which other operations may use at once.
    ///
    /// Choosing the id here needs Open vSwitch 2.13.
    pub fn insert(&mut self, table: &'static str, row: Row) -> Uuid {
        let uuid = Uuid::new_v4();
        self.push(Operation::Insert { table, uuid, row });
        uuid
    }

    /// Adds a value as a row of its table; see [`Row::encode`]. Other columns get their defaults.
    pub fn insert_row<T: Table + Serialize>(&mut self, row: &T) -> Result<RowId<T>, Error> {
        Ok(self.insert(T::NAME, Row::encode(row)?).into())
    }

    /// Overwrites the columns of a row that `T` has fields for. If the row has gone, the step
    /// [counts](Results::count) none.
    pub fn update_row<T: Table + Serialize>(
        &mut self,
        id: RowId<T>,
        row: &T,
    ) -> Result<Step, Error> {
        Ok(self.update(T::NAME, [Condition::row(id)], Row::encode(row)?))
    }

    /// Reads the columns that `T` has fields for, for [`Results::decode`]. Rows that are equal in
    /// them come back as one, unless a field is renamed to `_uuid`.
    pub fn select_rows<T: Table + DeserializeOwned>(
        &mut self,
        rows: impl Into<Vec<Condition>>,
    ) -> Step {
        let columns = columns_of::<T>().map(Vec::from);
        self.push(Operation::Select { table: T::NAME, r#where: rows.into(), columns })
    }

    /// Reads columns of some rows. Rows that are equal in those columns come back as one.
    pub fn select(
        &mut self,
        table: &'static str,
        rows: impl Into<Vec<Condition>>,
        columns: &[&'static str],
    ) -> Step {
        self.push(Operation::Select { table, r#where: rows.into(), columns: Some(columns.into()) })
    }

    /// Reads every column of every row.
    pub fn select_table(&mut self, table: &'static str) -> Step {
        self.push(Operation::Select { table, r#where: Vec::new(), columns: None })
    }

    /// Overwrites columns of some rows.
    pub fn update(
        &mut self,
        table: &'static str,
        rows: impl Into<Vec<Condition>>,
        row: Row,
    ) -> Step {
        self.push(Operation::Update { table, r#where: rows.into(), row })
    }

    /// Changes columns of some rows in place.
    pub fn mutate(
        &mut self,
        table: &'static str,
        rows: impl Into<Vec<Condition>>,
        mutations: impl Into<Vec<Mutation>>,
    ) -> Step {
        self.push(Operation::Mutate { table, r#where: rows.into(), mutations: mutations.into() })
    }

    /// Deletes some rows.
    pub fn delete(&mut self, table: &'static str, rows: impl Into<Vec<Condition>>) -> Step {
        self.push(Operation::Delete { table, r#where: rows.into() })
    }

    /// Fails the transaction unless such a row exists.
    pub fn require(&mut self, table: &'static str, rows: impl Into<Vec<Condition>>) {
        self.wait(table, rows.into(), Some(0));
    }

    /// Has the server hold the transaction until such a row exists. It goes on holding it after
    /// the caller's deadline, for as long as the connection lasts.
    pub fn wait_until(&mut self, table: &'static str, rows: impl Into<Vec<Condition>>) {
        self.wait(table, rows.into(), None);
    }

    /// Leaves a note in the database's log, for `ovsdb-tool show-log`.
    pub fn comment(&mut self, text: &str) {
        self.push(Operation::Comment { comment: text.into() });
    }

    /// Has the server put the transaction on its disk before it answers.
    pub fn durable(&mut self) {
        self.push(Operation::Commit { durable: true });
    }

    fn wait(&mut self, table: &'static str, r#where: Vec<Condition>, timeout: Option<u32>) {
        let columns = ["_uuid"];
        self.push(Operation::Wait { table, r#where, columns, until: "!=", rows: [], timeout });
    }

    fn push(&mut self, operation: Operation) -> Step {
        self.operations.push(operation);
        Step(self.operations.len() - 1)
    }

    /// The parameters of the `transact` request.
    pub(super) fn encode(&self, database: &str) -> Result<String, Error> {
        let mut params = format!("[{}", serde_json::Value::from(database));
        for operation in &self.operations {
            let json = serde_json::to_string(operation)
                .map_err(|cause| Error::Invalid(format!("{}: {cause}", operation.describe())))?;
            params.push(',');
            params.push_str(&json);
        }
        Ok(params + "]")
    }

    /// Reads the server's answer. An error past the last operation belongs to the commit.
    pub(super) fn decode(&self, result: &str) -> Result<Results, Error> {
        let answers: Vec<Option<&RawValue>> =
            serde_json::from_str(result).map_err(Error::protocol)?;
        let mut results = Vec::with_capacity(self.operations.len());
        let answers = answers.into_iter().take(self.operations.len() + 1);
        for (index, answer) in answers.map_while(|answer| answer).enumerate() {
            let answer: Answer = serde_json::from_str(answer.get()).map_err(Error::protocol)?;
            if let Some(error) = answer.error {
                let operation = self.operations.get(index);
                return Err(Error::Refused {
                    operation: operation.map_or("the transaction".into(), Operation::describe),
                    error,
                    details: answer.details,
                });
            }
            results.push(answer);
        }
        if results.len() < self.operations.len() {
            return Err(Error::protocol("an operation has no result"));
        }
        Ok(Results(results))
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Answer {
    count: usize,
    #[serde(deserialize_with = "bounded_rows")]
    rows: Vec<Row>,
    error: Option<String>,
    details: String,
}

fn bounded_rows<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Row>, D::Error> {
    let rows = Vec::<&RawValue>::deserialize(deserializer)?;
    rows.into_iter().map(|row| parse_part(row).map_err(serde::de::Error::custom)).collect()
}

/// What the operations of a committed [`Transaction`] found.
#[derive(Debug, Clone, Default)]
pub struct Results(Vec<Answer>);

impl Results {
    /// How many rows an update, mutation or deletion matched.
    pub fn count(&self, step: Step) -> usize {
        self.0.get(step.0).map_or(0, |answer| answer.count)
    }

    /// The rows that a selection found.
    pub fn rows(&self, step: Step) -> &[Row] {
        self.0.get(step.0).map_or(&[], |answer| &answer.rows)
    }

    /// The rows that a selection found, [decoded](Row::decode).
    pub fn decode<T: DeserializeOwned>(&self, step: Step) -> Result<Vec<T>, Error> {
        self.rows(step).iter().map(Row::decode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selected_row_is_bounded() {
        let mut transaction = Transaction::new();
        let step = transaction.select("Port", [], &["name"]);
        let answer = |length| {
            transaction.decode(&format!(r#"[{{"rows":[{{"name":"{}"}}]}}]"#, "x".repeat(length)))
        };
        assert_eq!(answer(1).unwrap().rows(step), [Row::new().with("name", "x")]);
        let error = answer(4 << 20).unwrap_err().to_string();
        assert!(error.contains("longer than 4194304 bytes"), "{error}");
    }
}
