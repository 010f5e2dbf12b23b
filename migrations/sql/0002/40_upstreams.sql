-- Whether `model` names an upstream. Only a later reply of that upstream makes up for such a fault.
ALTER TABLE _faults ADD COLUMN upstream boolean NOT NULL DEFAULT false;
