-- One row: the database's time at the latest sweep. Deadlines are judged by it, and a jump of the clock shows against it.
CREATE TABLE _clock (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    swept_at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 20);
INSERT INTO _clock DEFAULT VALUES;
